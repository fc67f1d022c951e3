"""Deformable attention, one head of one image at a time.

A head's maps are first copied, 32 channels at a time, into a slab that is dense, so that it stays in
cache, and has borders of zeros, so that no corner of a sample needs a test. Samples are located 16 at a
time. Backward makes two passes over one slab: it reads the values, and then it sums their gradient.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from mmops.backends.cpu import _memory, _threads, backend
from mmops.backends.cpu._jit import kernel, step
from mmops.backends.cpu._lanes import floor, interleave, prefetch, row_sums, unzip
from mmops.backends.cpu._memory import Array, flat
from mmops.backends.cpu._scratch import clear, indices, scratch
from mmops.backends.cpu._simd import (
    LANES,
    emit_load,
    emit_store,
    fma,
    load,
    load_first,
    splat,
    store,
    store_first,
    where,
)
from mmops.backends.cpu._threads import take

_CELL = 2 * LANES  # The channels of a slab.
_TILE = LANES * LANES
_BLOCK = 8  # Queries that are located together, ahead of their sums.
_SPARE_BYTES = 48 << 20


class _Problem(NamedTuple):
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


@backend.kernel("multi_scale_deform_attn", dtypes=_memory.ALL_DTYPES)
def multi_scale_deform_attn(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> Tensor:
    wide, locations, weights = _in_one_precision(value, locations, weights)
    images, _, heads, channels = value.shape
    output = _memory.empty((images, weights.shape[1], heads * channels), wide.dtype)
    threads, problem = _plan(wide, shapes, starts, locations, weights)
    _threads.run(_attend, threads, flat(output), flat(wide), problem, -(-threads // (images * heads)))
    return output.to(value.dtype)


@multi_scale_deform_attn.backward(deterministic=True)
def multi_scale_deform_attn_backward(
    grad_output: Tensor,
    value: Tensor,
    shapes: Tensor,
    starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    *,
    needs_grad: tuple[bool, ...],
) -> list[Tensor | None]:
    inputs = _in_one_precision(value, locations, weights)
    threads, problem = _plan(inputs[0], shapes, starts, *inputs[1:])
    threads, upstream = min(threads, value.shape[0] * value.shape[2]), flat(grad_output.to(inputs[0].dtype))
    grads: list[Any] = [None] * 3
    if needs_grad[0]:
        grads[0] = _memory.empty(value.shape, inputs[0].dtype)
        _threads.run(_value_gradient, threads, flat(grads[0]), upstream, problem)
    if any(needs_grad[1:]):
        grads[1:] = [_memory.empty(each.shape, each.dtype) for each in inputs[1:]]
        _threads.run(_sample_gradients, threads, *map(flat, grads[1:]), upstream, flat(inputs[0]), problem)
    originals = value, locations, weights
    return [
        grad if grad is None else grad.to(like.dtype) for grad, like in zip(grads, originals, strict=True)
    ]


def _in_one_precision(*tensors: Tensor) -> tuple[Tensor, ...]:
    is_double = any(each.dtype is torch.float64 for each in tensors)
    return tuple(each.double() for each in tensors) if is_double else tensors


def _plan(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> tuple[int, _Problem]:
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
    sizes = images, length, queries, heads, channels, samples, padded, cells * _CELL
    affordable = max((value.nbytes + _SPARE_BYTES) // (cells * _CELL * places.itemsize), 1)
    threads = min(_threads.thread_count(4 * channels * weights.numel() + value.numel()), affordable)
    return threads, _Problem(places, flat(weights), *tables, *sizes)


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

    `table` is `_Problem.by_sample`. A sample that is not near its map gets the first cells, which are zeros.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target, position, x, y, is_near, source, sample, stride = args
        longs = ir.VectorType(ir.IntType(64), LANES)
        zero, one, cell = (ir.Constant(longs, [each] * LANES) for each in (0, 1, _CELL))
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
def _load_pair(array: Array, at: int, count: int) -> tuple[Any, Any]:
    return load_first(array, at, count), load_first(array, at + LANES, count - LANES)


@step
def _store_pair(array: Array, at: int, pair: Any, count: int) -> None:
    store_first(array, at, pair[0], count)
    store_first(array, at + LANES, pair[1], count - LANES)


@step
def _prefetch_pair(array: Array, at: int) -> None:
    """A head's rows and positions lie too far apart for the processor to see them coming."""
    prefetch(array, at)
    prefetch(array, at + LANES)


@step
def _copy_maps(
    problem: _Problem, slab: Array, value: Array, image: int, channel: int, count: int, fills: bool
) -> None:
    """Copy `count` of an image's channels, counted over all heads, into the slab or out of it."""
    levels, stride = problem.levels, problem.heads * problem.channels
    for level in range(0, len(levels), 4):
        width, at = levels[level], (image * problem.length + levels[level + 3]) * stride + channel
        for y in range(levels[level + 1]):
            cell = (levels[level + 2] + y * (width + 1)) * _CELL
            for _ in range(width):
                _prefetch_pair(value, at + 2 * _BLOCK * stride)
                if fills:
                    _store_pair(slab, cell, _load_pair(value, at, count), _CELL)
                else:
                    _store_pair(value, at, _load_pair(slab, cell, _CELL), count)
                at, cell = at + stride, cell + _CELL


@step
def _locate(problem: _Problem, cells: Array, group: int, row: int, first: int) -> tuple[Any, Any, Any, Any]:
    """Store the cells of up to 16 of a row's samples, from its `first`.

    Return how far across and down them they lie, whether they are near the map, and their weights.
    """
    at, count = row * problem.samples + first, problem.samples - first
    front, back = _load_pair(problem.locations, 2 * at, 2 * count)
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
def _locate_block(problem: _Problem, cells: Array, shares: Array, begin: int, end: int) -> None:
    """Store the cells of one head's rows from `begin` to `end`, and the weight of each sample's corners."""
    group = 0
    for row in range(begin, end, problem.heads):
        for first in range(0, problem.samples, LANES):
            across, down, _, weight = _locate(problem, cells, group, row, first)
            at, upper, lower = 4 * LANES * group, weight * (1 - down), weight * down
            store(shares, at, upper * (1 - across))
            store(shares, at + LANES, upper * across)
            store(shares, at + 2 * LANES, lower * (1 - across))
            store(shares, at + 3 * LANES, lower * across)
            group += 1


@step
def _prefetch_next_block(
    problem: _Problem, locations: Array, weights: Array, rows: Array, row: int, channel: int
) -> None:
    row += _BLOCK * problem.heads
    _prefetch_pair(locations, 2 * row * problem.samples)
    prefetch(weights, row * problem.samples)
    _prefetch_pair(rows, row * problem.channels + channel)


@step
def _cells_of(cells: Array, group: int, lane: int) -> tuple[int, int]:
    at = 2 * LANES * group + lane
    return cells[np.uintp(at)], cells[np.uintp(at + LANES)]  # Unsigned indices need no test for wrapping.


@step
def _shares_of(shares: Array, group: int, lane: int, side: int) -> tuple[Any, Any]:
    at = (4 * group + 2 * side) * LANES + lane
    return shares[np.uintp(at)], shares[np.uintp(at + LANES)]


@step
def _blend(slab: Array, cell: int, shares: Any, sums: Any) -> tuple[Any, Any]:
    """Add a cell and the one on its right to `sums`."""
    low = fma(load(slab, cell + _CELL), shares[1], load(slab, cell) * shares[0])
    high = fma(load(slab, cell + _CELL + LANES), shares[1], load(slab, cell + LANES) * shares[0])
    return sums[0] + low, sums[1] + high


@kernel
def _attend(queue: Array, output: Array, value: Array, problem: _Problem, parts: int) -> None:
    """Where there are more threads than heads, each head's queries are cut into `parts`."""
    heads, queries, channels, samples = problem.heads, problem.queries, problem.channels, problem.samples
    slab, zero = scratch(value, problem.slab_size), splat(value, 0)
    cells, shares = indices(2 * _BLOCK * problem.padded), scratch(value, 4 * _BLOCK * problem.padded)
    clear(slab)
    task = take(queue)
    while task < problem.images * heads * parts:
        image, head, part = task // parts // heads, task // parts % heads, task % parts
        begin = (image * queries + part * queries // parts) * heads + head
        end = (image * queries + (part + 1) * queries // parts) * heads
        for channel in range(0, channels, _CELL):
            _copy_maps(problem, slab, value, image, head * channels + channel, channels - channel, True)
            for block in range(begin, end, _BLOCK * heads):
                stop, group = min(block + _BLOCK * heads, end), 0
                _locate_block(problem, cells, shares, block, stop)
                for row in range(block, stop, heads):
                    _prefetch_next_block(problem, problem.locations, problem.weights, output, row, channel)
                    above = below = (zero, zero)
                    for first in range(0, samples, LANES):
                        for lane in range(min(samples - first, LANES)):
                            upper, lower = _cells_of(cells, group, lane)
                            above = _blend(slab, upper, _shares_of(shares, group, lane, 0), above)
                            below = _blend(slab, lower, _shares_of(shares, group, lane, 1), below)
                        group += 1
                    total = above[0] + below[0], above[1] + below[1]
                    _store_pair(output, row * channels + channel, total, channels - channel)
        task = take(queue)


@step
def _spread(slab: Array, cell: int, shares: Any, gradient: Any) -> None:
    """Add to a cell and to the one on its right."""
    for side in range(2):
        at = cell + side * _CELL
        store(slab, at, fma(gradient[0], shares[side], load(slab, at)))
        store(slab, at + LANES, fma(gradient[1], shares[side], load(slab, at + LANES)))


@kernel
def _value_gradient(queue: Array, grad_value: Array, upstream: Array, problem: _Problem) -> None:
    """What falls on the slab's borders is dropped."""
    heads, queries, channels, samples = problem.heads, problem.queries, problem.channels, problem.samples
    slab = scratch(upstream, problem.slab_size)
    cells, shares = indices(2 * _BLOCK * problem.padded), scratch(upstream, 4 * _BLOCK * problem.padded)
    task = take(queue)
    while task < problem.images * heads:
        image, head = task // heads, task % heads
        end = (image + 1) * queries * heads
        for channel in range(0, channels, _CELL):
            clear(slab)
            for block in range(image * queries * heads + head, end, _BLOCK * heads):
                stop, group = min(block + _BLOCK * heads, end), 0
                _locate_block(problem, cells, shares, block, stop)
                for row in range(block, stop, heads):
                    _prefetch_next_block(problem, problem.locations, problem.weights, upstream, row, channel)
                    gradient = _load_pair(upstream, row * channels + channel, channels - channel)
                    for first in range(0, samples, LANES):
                        for lane in range(min(samples - first, LANES)):
                            upper, lower = _cells_of(cells, group, lane)
                            _spread(slab, upper, _shares_of(shares, group, lane, 0), gradient)
                            _spread(slab, lower, _shares_of(shares, group, lane, 1), gradient)
                        group += 1
            _copy_maps(problem, slab, grad_value, image, head * channels + channel, channels - channel, False)
        task = take(queue)


@step
def _products(slab: Array, cell: int, gradient: Any) -> Any:
    return fma(load(slab, cell + LANES), gradient[1], load(slab, cell) * gradient[0])


@step
def _corner_dots(slab: Array, cells: Array, count: int, gradient: Any, products: Array) -> Any:
    """Return the dot products of `gradient` with the four corners, row by row, of `count` samples."""
    for lane in range(count):
        upper, lower = _cells_of(cells, 0, lane)
        store(products, lane * LANES, _products(slab, upper, gradient))
        store(products, lane * LANES + _TILE, _products(slab, upper + _CELL, gradient))
        store(products, lane * LANES + 2 * _TILE, _products(slab, lower, gradient))
        store(products, lane * LANES + 3 * _TILE, _products(slab, lower + _CELL, gradient))
    return (
        row_sums(products, 0),
        row_sums(products, _TILE),
        row_sums(products, 2 * _TILE),
        row_sums(products, 3 * _TILE),
    )


@step
def _accumulate(target: Array, at: int, vector: Any, count: int, adds: bool) -> None:
    store_first(target, at, vector + load_first(target, at, count) if adds else vector, count)


@kernel
def _sample_gradients(
    queue: Array, grad_locations: Array, grad_weights: Array, upstream: Array, value: Array, problem: _Problem
) -> None:
    heads, queries, channels, samples = problem.heads, problem.queries, problem.channels, problem.samples
    slab, cells, products = scratch(value, problem.slab_size), indices(2 * LANES), scratch(value, 4 * _TILE)
    clear(slab)
    clear(products)
    task = take(queue)
    while task < problem.images * heads:
        image, head = task // heads, task % heads
        for channel in range(0, channels, _CELL):
            _copy_maps(problem, slab, value, image, head * channels + channel, channels - channel, True)
            for row in range(image * queries * heads + head, (image + 1) * queries * heads, heads):
                _prefetch_next_block(problem, problem.locations, problem.weights, upstream, row, channel)
                _prefetch_next_block(problem, grad_locations, grad_weights, upstream, row, channel)
                gradient = _load_pair(upstream, row * channels + channel, channels - channel)
                for first in range(0, samples, LANES):
                    at, count = row * samples + first, samples - first
                    across, down, near, weight = _locate(problem, cells, 0, row, first)
                    a, b, c, d = _corner_dots(slab, cells, min(count, LANES), gradient, products)
                    above, below = a * (1 - across) + b * across, c * (1 - across) + d * across
                    along_x = ((b - a) * (1 - down) + (d - c) * down) * weight * load(problem.sides, first)
                    along_y = (below - above) * weight * load(problem.sides, problem.padded + first)
                    front, back = interleave(where(near, along_x, 0), where(near, along_y, 0))
                    _accumulate(grad_weights, at, above * (1 - down) + below * down, count, channel > 0)
                    _accumulate(grad_locations, 2 * at, front, 2 * count, channel > 0)
                    _accumulate(grad_locations, 2 * at + LANES, back, 2 * count - LANES, channel > 0)
        task = take(queue)
