"""PAConv's mixing, in vectors along the channels. In backward a task owns a range of one cloud's bank."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import Step, kernel, step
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
    store_first,
    whole_vectors,
)
from mmops.backends.cpu._simd.blocks import add_scaled, over_channels, store_block
from mmops.backends.cpu._simd.feature_maps import FeatureMaps, read_rows, write_rows
from mmops.backends.cpu._simd.matrix import Matrix

_CENTRES_PER_TASK = 8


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


class _Places(NamedTuple):
    """Where one neighbour's operands start: its centre's features, its own, and its scores."""

    own: int
    other: int
    scores: int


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


@over_channels
def _mix_neighbour(load_block: Step, fill_block: Step) -> Step:
    """Put at `tile[row]` the sum over the bank of one neighbour's scores times its differences."""

    @step
    def mix_block(channel: int, remaining: int, args: tuple[Array, int, _Operands, _Places, _Sizes]) -> None:
        tile, row, (scores, points, centres), places, sizes = args
        sums = fill_block(splat(tile, 0))
        for weight in range(sizes.bank if min(places.own, places.other) >= 0 else 0):
            at = weight * sizes.channels + channel
            ours, theirs = (
                load_block(centres, places.own + at, remaining),
                load_block(points, places.other + at, remaining),
            )
            sums = add_scaled(sums, add_scaled(theirs, ours, -1), scores[np.uintp(places.scores + weight)])
        store_block(tile, row + channel, sums)

    return mix_block


@kernel
def _mix(queue: Array, output: Array, inputs: _Operands, indices: Array, sizes: _Sizes) -> None:
    """A task is a few centres of one cloud."""
    clouds, centres, neighbours, bank, _, channels = sizes
    pitch, runs = whole_vectors(channels), -(-centres // _CENTRES_PER_TASK)
    tile, task = scratch(output, _CENTRES_PER_TASK * neighbours * pitch), take(queue)
    maps = FeatureMaps(output, channels, centres * neighbours, False)
    while task < clouds * runs:
        cloud, first = task // runs, task % runs * _CENTRES_PER_TASK
        end, row = min(first + _CENTRES_PER_TASK, centres), 0
        for centre in range(cloud * centres + first, cloud * centres + end):
            own = _features_of(indices, centre, 0, sizes)
            for neighbour in range(neighbours):
                other = _features_of(indices, centre, neighbour, sizes)
                places = _Places(own, other, (centre * neighbours + neighbour) * bank)
                _mix_neighbour(channels, (tile, row, inputs, places, sizes))
                row += pitch
        write_rows(Matrix(tile, 0, pitch), maps, cloud, (first * neighbours, end * neighbours), (0, channels))
        task = take(queue)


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
    maps = FeatureMaps(upstream, channels, centres * neighbours, False)
    clear(tile)
    while task < clouds * parts:
        cloud, part = task // parts, task % parts
        for centre in range(cloud * centres, (cloud + 1) * centres):
            own = _features_of(indices, centre, 0, sizes)
            first = (centre - cloud * centres) * neighbours
            read_rows(Matrix(tile, 0, pitch), maps, cloud, (first, first + neighbours), (0, channels))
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
