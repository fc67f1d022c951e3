"""PAConv's mixing, in vectors along the channels. In backward a task owns a range of one cloud's bank."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import Array, flat
from mmops.backends.cpu._runtime.scratch import clear, scratch
from mmops.backends.cpu._runtime.threads import run_tasks, take, thread_count
from mmops.backends.cpu._simd import (
    LANES,
    fma,
    lane_sum,
    load,
    load_first,
    splat,
    store,
    store_first,
    whole_vectors,
)

_CENTRES_PER_TASK = 16


class _Sizes(NamedTuple):
    clouds: int
    centres: int
    neighbours: int
    bank: int
    points: int
    channels: int


class _Operands(NamedTuple):
    """The three differentiable inputs, or their gradients."""

    scores: Array
    points: Array
    centres: Array


@backend.kernel("assign_score_withk", dtypes=memory.WIDE_DTYPES)
def assign_score_withk(scores: Tensor, points: Tensor, centres: Tensor, indices: Tensor) -> Tensor:
    sizes = _sizes(scores, points)
    output = memory.empty((sizes.clouds, sizes.channels, sizes.centres, sizes.neighbours), points.dtype)
    inputs = _Operands(flat(scores), flat(points), flat(centres))
    run_tasks(_mix, thread_count(output.numel() * sizes.bank), flat(output), inputs, flat(indices), sizes)
    return output


@assign_score_withk.backward(deterministic=True)
def assign_score_withk_backward(
    grad_output: Tensor, scores: Tensor, points: Tensor, centres: Tensor, indices: Tensor
) -> list[Tensor]:
    sizes, inputs = _sizes(scores, points), (scores, points, centres)
    grads = [memory.empty(each.shape, each.dtype).zero_() for each in inputs]
    threads = thread_count(3 * grad_output.numel() * sizes.bank)
    parts = min(-(-threads // sizes.clouds), sizes.bank)
    operands = _Operands(*map(flat, grads)), flat(grad_output), _Operands(*map(flat, inputs))
    run_tasks(_mix_backward, threads, *operands, flat(indices), sizes, parts)
    return grads


def _sizes(scores: Tensor, points: Tensor) -> _Sizes:
    clouds, centres, neighbours, bank = scores.shape
    return _Sizes(clouds, centres, neighbours, bank, points.shape[1], points.shape[3])


@step
def _features_of(indices: Array, centre: int, neighbour: int, sizes: _Sizes) -> int:
    """Return where a neighbour's features start, or -1 for an index out of range."""
    point, cloud = indices[centre * sizes.neighbours + neighbour], centre // sizes.centres
    return (cloud * sizes.points + point) * sizes.bank * sizes.channels if 0 <= point < sizes.points else -1


@step
def _output_at(centre: int, channel: int, sizes: _Sizes) -> int:
    plane = centre // sizes.centres * sizes.channels + channel
    return (plane * sizes.centres + centre % sizes.centres) * sizes.neighbours


@kernel
def _mix(queue: Array, output: Array, inputs: _Operands, indices: Array, sizes: _Sizes) -> None:
    clouds, centres, neighbours, bank, _, channels = sizes
    pitch = whole_vectors(channels)
    tile, start = scratch(output, neighbours * pitch), take(queue) * _CENTRES_PER_TASK
    while start < clouds * centres:
        for centre in range(start, min(start + _CENTRES_PER_TASK, clouds * centres)):
            own = _features_of(indices, centre, 0, sizes)
            for neighbour in range(neighbours):
                other, scores = (
                    _features_of(indices, centre, neighbour, sizes),
                    centre * neighbours + neighbour,
                )
                for channel in range(0, channels, LANES):
                    sums, count = splat(tile, 0), min(channels - channel, LANES)
                    for weight in range(bank if own >= 0 and other >= 0 else 0):
                        at = weight * channels + channel
                        difference = load_first(inputs.points, other + at, count)
                        difference -= load_first(inputs.centres, own + at, count)
                        sums = fma(difference, inputs.scores[np.uintp(scores * bank + weight)], sums)
                    store(tile, neighbour * pitch + channel, sums)
            for channel in range(channels):
                at = _output_at(centre, channel, sizes)
                for neighbour in range(neighbours):
                    output[np.uintp(at + neighbour)] = tile[np.uintp(neighbour * pitch + channel)]
        start = take(queue) * _CENTRES_PER_TASK


@kernel
def _mix_backward(
    queue: Array,
    grads: _Operands,
    upstream: Array,
    inputs: _Operands,
    indices: Array,
    sizes: _Sizes,
    parts: int,
) -> None:
    clouds, centres, neighbours, bank, _, channels = sizes
    pitch = whole_vectors(channels)
    tile, task = scratch(upstream, neighbours * pitch), take(queue)
    clear(tile)
    while task < clouds * parts:
        cloud, part = task // parts, task % parts
        for centre in range(cloud * centres, (cloud + 1) * centres):
            own = _features_of(indices, centre, 0, sizes)
            for channel in range(channels):
                at = _output_at(centre, channel, sizes)
                for neighbour in range(neighbours):
                    tile[np.uintp(neighbour * pitch + channel)] = upstream[np.uintp(at + neighbour)]
            for neighbour in range(neighbours if own >= 0 else 0):
                other = _features_of(indices, centre, neighbour, sizes)
                for weight in range(part * bank // parts, (part + 1) * bank // parts if other >= 0 else 0):
                    score, sums = (centre * neighbours + neighbour) * bank + weight, splat(tile, 0)
                    for channel in range(0, channels, LANES):
                        at, count = weight * channels + channel, min(channels - channel, LANES)
                        gradient = load(tile, neighbour * pitch + channel)
                        difference = load_first(inputs.points, other + at, count)
                        sums = fma(gradient, difference - load_first(inputs.centres, own + at, count), sums)
                        term = gradient * inputs.scores[score]
                        to_point = load_first(grads.points, other + at, count) + term
                        store_first(grads.points, other + at, to_point, count)
                        store_first(
                            grads.centres, own + at, load_first(grads.centres, own + at, count) - term, count
                        )
                    grads.scores[score] = lane_sum(sums)
        task = take(queue)
