"""The slabs of deformable attention, and where its samples lie in them.

A head's maps are copied, 32 channels at a time, into a slab that is dense, so that it stays in cache, and has
borders of zeros, so that no corner of a sample needs a test. Samples are located 16 at a time.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from mmops.backends.cpu._runtime.jit import step
from mmops.backends.cpu._runtime.memory import Array, flat
from mmops.backends.cpu._runtime.threads import thread_count
from mmops.backends.cpu._simd.lanes import floor, prefetch, unzip
from mmops.backends.cpu._simd.vectors import (
    LANES,
    emit_load,
    emit_store,
    load,
    load_first,
    store,
    store_first,
    where,
)

CELL = 2 * LANES  # The channels of a slab.
BLOCK = 8  # Queries that are located together, ahead of their sums.
_SPARE_BYTES = 48 << 20


class Problem(NamedTuple):
    """What the kernels share. A row is one head of one query, with `samples` samples over all levels."""

    locations: Array
    weights: Array
    levels: Array  # Each level's width, height, first cell in the slab, and first position in the value.
    by_sample: Array  # The first three of those for each sample, as three runs of `padded`.
    sides: Array  # The first two runs, as floats.
    images: int
    length: int
    queries: int
    heads: int
    channels: int
    samples: int
    padded: int
    slab_size: int


def plan(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> tuple[int, Problem]:
    """Lay the levels out in a slab, and choose how many threads, each with a slab, to run.

    A level has a row of zeros above and below, and one zero between its rows. Cells 0 and 1 are zeros too.
    """
    images, length, heads, channels = value.shape
    queries, _, _, points = weights.shape[1:]
    levels, cells = [], 2
    for (height, width), start in zip(shapes.tolist(), starts.tolist(), strict=True):
        height, width = (height, width) if height and width else (0, 0)
        levels.append((width, height, cells + width + 2, start))
        cells += (height + 2) * (width + 1) + 1
    table, samples, places = np.array(levels), len(levels) * points, flat(locations)
    padded = -(-samples // LANES) * LANES
    by_sample = np.zeros((3, padded), np.int64)
    by_sample[:, :samples] = table[:, :3].T.repeat(points, axis=1)
    tables = table.ravel(), by_sample.ravel(), by_sample[:2].astype(places.dtype).ravel()
    sizes = images, length, queries, heads, channels, samples, padded, cells * CELL
    affordable = max((value.nbytes + _SPARE_BYTES) // (cells * CELL * places.itemsize), 1)
    threads = min(thread_count(4 * channels * weights.numel() + value.numel()), affordable)
    return threads, Problem(places, flat(weights), *tables, *sizes)


@intrinsic
def _store_cells(
    typing_context: Any,
    cells: Any,
    at: Any,
    left: Any,
    top: Any,
    near: Any,
    table: Any,
    first: Any,
    padded: Any,
) -> Any:
    """Store where in the slab the upper left corners of 16 samples are, and after them the lower left.

    `table` is `Problem.by_sample`. A sample that is not near its map gets the first cells, which are zeros.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target, position, x, y, is_near, source, sample, stride = args
        longs = ir.VectorType(ir.IntType(64), LANES)
        zero, one, cell = (ir.Constant(longs, [each] * LANES) for each in (0, 1, CELL))
        pitch = builder.add(emit_load(context, builder, table, source, sample), one)
        origin = emit_load(context, builder, table, source, builder.add(sample, builder.add(stride, stride)))
        within = builder.add(builder.mul(builder.fptosi(y, longs), pitch), builder.fptosi(x, longs))
        upper = builder.add(origin, within)
        for shift, corner in ((0, upper), (LANES, builder.add(upper, pitch))):
            address = builder.select(is_near, builder.mul(corner, cell), zero)
            emit_store(context, builder, cells, target, builder.add(position, position.type(shift)), address)

    size = types.intp
    return types.none(cells, size, left, top, near, table, size, size), generate


@step
def load_pair(array: Array, at: int, count: int) -> tuple[Any, Any]:
    return load_first(array, at, count), load_first(array, at + LANES, count - LANES)


@step
def store_pair(array: Array, at: int, pair: Any, count: int) -> None:
    store_first(array, at, pair[0], count)
    store_first(array, at + LANES, pair[1], count - LANES)


@step
def _prefetch_pair(array: Array, at: int) -> None:
    """A head's rows and positions lie too far apart for the processor to see them coming."""
    prefetch(array, at)
    prefetch(array, at + LANES)


@step
def copy_maps(
    problem: Problem, slab: Array, value: Array, image: int, channel: int, count: int, fills: bool
) -> None:
    """Copy `count` of an image's channels, counted over all heads, into the slab or out of it."""
    levels, stride = problem.levels, problem.heads * problem.channels
    for level in range(0, len(levels), 4):
        width, at = levels[level], (image * problem.length + levels[level + 3]) * stride + channel
        for y in range(levels[level + 1]):
            cell = (levels[level + 2] + y * (width + 1)) * CELL
            for _ in range(width):
                _prefetch_pair(value, at + 2 * BLOCK * stride)
                if fills:
                    store_pair(slab, cell, load_pair(value, at, count), CELL)
                else:
                    store_pair(value, at, load_pair(slab, cell, CELL), count)
                at, cell = at + stride, cell + CELL


@step
def locate(problem: Problem, cells: Array, group: int, row: int, first: int) -> tuple[Any, Any, Any, Any]:
    """Store the cells of up to 16 of a row's samples, from its `first`.

    Return how far across and down them they lie, whether they are near the map, and their weights.
    """
    at, count = row * problem.samples + first, problem.samples - first
    front, back = load_pair(problem.locations, 2 * at, 2 * count)
    u, v = unzip(front, back)
    width, height = load(problem.sides, first), load(problem.sides, problem.padded + first)
    x, y = u * width - 0.5, v * height - 0.5
    near = (x >= -1) & (x < width) & (y >= -1) & (y < height)
    x, y = where(near, x, 0), where(near, y, 0)
    left, top = floor(x), floor(y)
    _store_cells(cells, 2 * LANES * group, left, top, near, problem.by_sample, first, problem.padded)
    diverged = (u - u) + (v - v)  # NaN for a location that is not finite, and else 0.
    return x - left, y - top, near, load_first(problem.weights, at, count) + diverged


@step
def locate_block(problem: Problem, cells: Array, shares: Array, begin: int, end: int) -> None:
    """Store the cells of one head's rows from `begin` to `end`, and the weight of each sample's corners."""
    group = 0
    for row in range(begin, end, problem.heads):
        for first in range(0, problem.samples, LANES):
            across, down, _, weight = locate(problem, cells, group, row, first)
            at, upper, lower = 4 * LANES * group, weight * (1 - down), weight * down
            store(shares, at, upper * (1 - across))
            store(shares, at + LANES, upper * across)
            store(shares, at + 2 * LANES, lower * (1 - across))
            store(shares, at + 3 * LANES, lower * across)
            group += 1


@step
def prefetch_next_block(
    problem: Problem, locations: Array, weights: Array, rows: Array, row: int, channel: int
) -> None:
    row += BLOCK * problem.heads
    _prefetch_pair(locations, 2 * row * problem.samples)
    prefetch(weights, row * problem.samples)
    _prefetch_pair(rows, row * problem.channels + channel)


@step
def cells_of(cells: Array, group: int, lane: int) -> tuple[int, int]:
    at = 2 * LANES * group + lane
    return cells[np.uintp(at)], cells[np.uintp(at + LANES)]  # Unsigned indices need no test for wrapping.


@step
def shares_of(shares: Array, group: int, lane: int, side: int) -> tuple[Any, Any]:
    at = (4 * group + 2 * side) * LANES + lane
    return shares[np.uintp(at)], shares[np.uintp(at + LANES)]
