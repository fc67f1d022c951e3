"""Grouping in stacked clouds: each centre's neighbours are rows, which are transposed a square at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from mmops.backends.cpu._points.clouds import bounds_of, within
from mmops.backends.cpu._runtime.jit import kernel
from mmops.backends.cpu._runtime.memory import Array, flat
from mmops.backends.cpu._runtime.scratch import clear, scratch
from mmops.backends.cpu._runtime.threads import run_parts, run_tasks, take, thread_count
from mmops.backends.cpu._simd import LANES, load, load_first, prefetch, store, store_first
from mmops.backends.cpu._simd.matrix import Matrix
from mmops.backends.cpu._simd.streaming import copy_out, finish_streaming, is_worth_streaming
from mmops.backends.cpu._simd.transpose import transpose_square

_WORK_PER_ELEMENT = 8
_CENTRES_AHEAD = 4


class _Stack(NamedTuple):
    """Where each cloud's points and centres start, and then where the last one's end."""

    point_bounds: Array
    centre_bounds: Array
    channels: int
    neighbours: int


def group_stack(grouped: Tensor, features: Tensor, indices: Tensor, counts: Sequence[Tensor | None]) -> None:
    """Fill `grouped`, `(M, C, K)`, from features `(N, C)` at indices `(M, K)`."""
    operands = flat(grouped), flat(features), flat(indices.int()), _stack(features, indices, counts)
    threads = thread_count(_WORK_PER_ELEMENT * grouped.numel())
    run_parts(_group, threads, len(indices), *operands, is_worth_streaming(grouped))


def group_stack_backward(
    upstream: Tensor, grad_features: Tensor, indices: Tensor, counts: Sequence[Tensor | None]
) -> None:
    operands = (
        flat(upstream),
        flat(grad_features),
        flat(indices.int()),
        _stack(grad_features, indices, counts),
    )
    run_tasks(_group_backward, thread_count(_WORK_PER_ELEMENT * upstream.numel()), *operands)


def _stack(features: Tensor, indices: Tensor, counts: Sequence[Tensor | None]) -> _Stack:
    bounds = bounds_of(features.shape, counts[0]), bounds_of(indices.shape, counts[1])
    return _Stack(*bounds, features.shape[1], indices.shape[1])


@kernel
def _group(
    begin: int, end: int, grouped: Array, table: Array, indices: Array, stack: _Stack, streams: bool
) -> None:
    point_bounds, centre_bounds, channels, neighbours = stack
    size = channels * neighbours
    square, turned, block = scratch(table, LANES * LANES), scratch(table, LANES * LANES), scratch(table, size)
    clear(square)
    for cloud in range(len(point_bounds) - 1):
        start, points = point_bounds[cloud], point_bounds[cloud + 1] - point_bounds[cloud]
        for centre in range(max(centre_bounds[cloud], begin), min(centre_bounds[cloud + 1], end)):
            for channel in range(0, channels, LANES):
                width = min(channels - channel, LANES)
                readable = width if points else 0  # An empty cloud gives zeros.
                for first in range(0, neighbours, LANES):
                    count = min(neighbours - first, LANES)
                    for one in range(count):
                        row = start + within(indices[np.uintp(centre * neighbours + first + one)], points)
                        store(square, one * LANES, load_first(table, row * channels + channel, readable))
                    transpose_square(Matrix(turned, 0, LANES), Matrix(square, 0, LANES))
                    for one in range(width):
                        at = (channel + one) * neighbours + first
                        store_first(block, at, load(turned, one * LANES), count)
            copy_out(grouped, centre * size, block, size, streams)
    finish_streaming()


@kernel
def _group_backward(queue: Array, upstream: Array, table: Array, indices: Array, stack: _Stack) -> None:
    """A task owns a vector of one cloud's channels, and adds in order."""
    point_bounds, centre_bounds, channels, neighbours = stack
    square, turned = scratch(table, LANES * LANES), scratch(table, LANES * LANES)
    groups, task = -(-channels // LANES), take(queue)
    clear(square)
    while task < (len(point_bounds) - 1) * groups:
        cloud, channel = task // groups, task % groups * LANES
        start, points = point_bounds[cloud], point_bounds[cloud + 1] - point_bounds[cloud]
        width, sums = min(channels - channel, LANES), scratch(table, points * LANES)
        clear(sums)
        for centre in range(centre_bounds[cloud], centre_bounds[cloud + 1] if points else 0):
            for first in range(0, neighbours, LANES):
                count = min(neighbours - first, LANES)
                for one in range(width):
                    at = (centre * channels + channel + one) * neighbours + first
                    prefetch(upstream, at + _CENTRES_AHEAD * channels * neighbours)
                    store(square, one * LANES, load_first(upstream, at, count))
                transpose_square(Matrix(turned, 0, LANES), Matrix(square, 0, LANES))
                for one in range(count):
                    row = within(indices[np.uintp(centre * neighbours + first + one)], points) * LANES
                    store(sums, row, load(sums, row) + load(turned, one * LANES))
        for point in range(points):
            store_first(table, (start + point) * channels + channel, load(sums, point * LANES), width)
        task = take(queue)
