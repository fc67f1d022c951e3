"""Deformable attention, one head of one image at a time.

A head's maps are first copied, 32 channels at a time, into a slab that is dense, so that it stays in
cache, and has borders of zeros, so that no corner of a sample needs a test. Samples are located 16 at a
time. Backward makes two passes over one slab: it reads the values, and then it sums their gradient.
"""

from __future__ import annotations

from typing import Any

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
_BLOCK = 8  # Queries that are located together, ahead of their sums.
_SPARE_BYTES = 48 << 20


@backend.kernel("multi_scale_deform_attn", dtypes=_memory.ALL_DTYPES)
def multi_scale_deform_attn(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> Tensor:
    wide, locations, weights = _in_one_precision(value, locations, weights)
    images, _, heads, channels = value.shape
    output = _memory.empty((images, weights.shape[1], heads * channels), wide.dtype)
    threads, problem = _plan(wide, shapes, starts, locations, weights)
    _threads.run(_attend, threads, flat(output), flat(wide), *problem, -(-threads // (images * heads)))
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
        _threads.run(_value_gradient, threads, flat(grads[0]), upstream, *problem)
    if any(needs_grad[1:]):
        grads[1:] = [_memory.empty(each.shape, each.dtype) for each in inputs[1:]]
        _threads.run(_sample_gradients, threads, *map(flat, grads[1:]), upstream, flat(inputs[0]), *problem)
    originals = value, locations, weights
    return [
        grad if grad is None else grad.to(like.dtype) for grad, like in zip(grads, originals, strict=True)
    ]


def _in_one_precision(*tensors: Tensor) -> tuple[Tensor, ...]:
    is_double = any(each.dtype is torch.float64 for each in tensors)
    return tuple(each.double() for each in tensors) if is_double else tensors


def _plan(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> tuple[int, tuple[Any, ...]]:
    """Lay the levels out in a slab. Return the number of threads, and the arguments that the kernels share.

    A level has a row of zeros above and below, and one zero between its rows. Cells 0 to 2 are zeros too.
    """
    images, length, heads, channels = value.shape
    queries, _, _, points = weights.shape[1:]
    levels, cells = [], 3
    for (height, width), start in zip(shapes.tolist(), starts.tolist(), strict=True):
        height, width = (height, width) if height and width else (0, 0)
        levels.append((width, height, cells + width + 2, start))
        cells += (height + 2) * (width + 1) + 1
    table, samples = np.array(levels), len(levels) * points
    by_sample = np.zeros((3, -(-samples // LANES) * LANES), np.int64)
    by_sample[:, :samples] = table[:, :3].T.repeat(points, axis=1)
    slab_bytes = cells * _CELL * weights.element_size()
    work = 4 * channels * weights.numel() + value.numel()
    threads = min(_threads.thread_count(work), max((value.nbytes + _SPARE_BYTES) // slab_bytes, 1))
    sizes = (images, length, queries, heads, channels, samples, cells)
    places = flat(locations)
    sides = by_sample[:2].astype(places.dtype).ravel()
    return threads, (places, flat(weights), sides, by_sample.ravel(), table.ravel(), sizes)


@intrinsic
def _store_cells(
    typing_context: Any, cells: Any, at: Any, left: Any, top: Any, near: Any, table: Any, first: Any, row: Any
) -> Any:
    """Store where in the slab the upper left corners of 16 samples are, and after them the lower left.

    `table` holds, `row` apart, each sample's width, height and first cell. One that is not near reads zeros.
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
def _locate(
    cells: Array, group: int, locations: Array, at: int, count: int, sides: Array, table: Array, first: int
) -> tuple[Any, Any, Any, Any]:
    """Store the cells of up to 16 samples.

    Return how far across and down them they lie, whether they are near the map, and NaN where not finite.
    """
    row = len(sides) >> 1
    u, v = unzip(
        load_first(locations, 2 * at, 2 * count), load_first(locations, 2 * at + LANES, 2 * count - LANES)
    )
    width, height = load(sides, first), load(sides, row + first)
    x, y = u * width - 0.5, v * height - 0.5
    near = (x >= -1) & (x < width) & (y >= -1) & (y < height)
    x, y = where(near, x, 0), where(near, y, 0)
    left, top = floor(x), floor(y)
    _store_cells(cells, 2 * LANES * group, left, top, near, table, first, row)
    return x - left, y - top, near, (u - u) + (v - v)


@step
def _store_shares(shares: Array, group: int, across: Any, down: Any, weight: Any) -> None:
    at, lower = 4 * LANES * group, weight * down
    upper = weight * (1 - down)
    store(shares, at, upper * (1 - across))
    store(shares, at + LANES, upper * across)
    store(shares, at + 2 * LANES, lower * (1 - across))
    store(shares, at + 3 * LANES, lower * across)


@step
def _prefetch_query(
    locations: Array, weights: Array, rows: Array, row: int, sizes: Any, channel: int
) -> None:
    """A head's queries lie too far apart for the processor to see them coming."""
    channels, samples = sizes[4], sizes[5]
    prefetch(locations, 2 * row * samples)
    prefetch(locations, 2 * row * samples + LANES)
    prefetch(weights, row * samples)
    prefetch(rows, row * channels + channel)
    prefetch(rows, row * channels + channel + LANES)


@step
def _fill_slab(slab: Array, value: Array, at: int, stride: int, count: int, levels: Array) -> None:
    for level in range(0, len(levels), 4):
        width, source = levels[level], at + levels[level + 3] * stride
        for y in range(levels[level + 1]):
            target = (levels[level + 2] + y * (width + 1)) * _CELL
            for _ in range(width):
                prefetch(value, source + 16 * stride)
                prefetch(value, source + 16 * stride + LANES)
                store(slab, target, load_first(value, source, count))
                store(slab, target + LANES, load_first(value, source + LANES, count - LANES))
                source, target = source + stride, target + _CELL


@kernel
def _attend(
    queue: Array,
    output: Array,
    value: Array,
    locations: Array,
    weights: Array,
    sides: Array,
    table: Array,
    levels: Array,
    sizes: Any,
    parts: int,
) -> None:
    images, length, queries, heads, channels, samples, slab_cells = sizes
    slab = scratch(value, slab_cells * _CELL)
    cells, shares = indices(_BLOCK * len(sides)), scratch(value, 2 * _BLOCK * len(sides))
    clear(slab)
    task = take(queue)
    while task < images * heads * parts:
        image, head, part = task // parts // heads, task // parts % heads, task % parts
        begin, end = (
            image * queries + part * queries // parts,
            image * queries + (part + 1) * queries // parts,
        )
        for channel in range(0, channels, _CELL):
            count = channels - channel
            _fill_slab(
                slab,
                value,
                (image * length * heads + head) * channels + channel,
                heads * channels,
                count,
                levels,
            )
            for block in range(begin, end, _BLOCK):
                stop, group = min(block + _BLOCK, end), 0
                for query in range(block, stop):
                    for first in range(0, samples, LANES):
                        at = (query * heads + head) * samples + first
                        across, down, _, diverged = _locate(
                            cells, group, locations, at, samples - first, sides, table, first
                        )
                        _store_shares(
                            shares, group, across, down, load_first(weights, at, samples - first) + diverged
                        )
                        group += 1
                group = 0
                for query in range(block, stop):
                    _prefetch_query(
                        locations, weights, output, (query + _BLOCK) * heads + head, sizes, channel
                    )
                    low = high = next_low = next_high = splat(value, 0)
                    for first in range(0, samples, LANES):
                        for lane in range(min(samples - first, LANES)):
                            upper, lower = _cells_of(cells, group, lane)
                            a, b, c, d = _shares_of(shares, group, lane)
                            low = fma(load(slab, upper + _CELL), b, load(slab, upper) * a) + low
                            high = (
                                fma(load(slab, upper + _CELL + LANES), b, load(slab, upper + LANES) * a)
                                + high
                            )
                            next_low = fma(load(slab, lower + _CELL), d, load(slab, lower) * c) + next_low
                            next_high = (
                                fma(load(slab, lower + _CELL + LANES), d, load(slab, lower + LANES) * c)
                                + next_high
                            )
                        group += 1
                    at = (query * heads + head) * channels + channel
                    store_first(output, at, low + next_low, count)
                    store_first(output, at + LANES, high + next_high, count - LANES)
        task = take(queue)


@step
def _cells_of(cells: Array, group: int, lane: int) -> tuple[int, int]:
    at = 2 * LANES * group + lane
    return cells[np.uintp(at)], cells[np.uintp(at + LANES)]  # Unsigned indices need no test for wrapping.


@step
def _shares_of(shares: Array, group: int, lane: int) -> tuple[Any, Any, Any, Any]:
    at = 4 * LANES * group + lane
    return (
        shares[np.uintp(at)],
        shares[np.uintp(at + LANES)],
        shares[np.uintp(at + 2 * LANES)],
        shares[np.uintp(at + 3 * LANES)],
    )


@step
def _add_to_cell(slab: Array, at: int, low: Any, high: Any, share: Any) -> None:
    store(slab, at, fma(low, share, load(slab, at)))
    store(slab, at + LANES, fma(high, share, load(slab, at + LANES)))


@kernel
def _value_gradient(
    queue: Array,
    grad_value: Array,
    upstream: Array,
    locations: Array,
    weights: Array,
    sides: Array,
    table: Array,
    levels: Array,
    sizes: Any,
) -> None:
    images, length, queries, heads, channels, samples, slab_cells = sizes
    slab = scratch(upstream, slab_cells * _CELL)
    cells, shares = indices(_BLOCK * len(sides)), scratch(upstream, 2 * _BLOCK * len(sides))
    task = take(queue)
    while task < images * heads:
        image, head = task // heads, task % heads
        end = (image + 1) * queries
        for channel in range(0, channels, _CELL):
            count = channels - channel
            clear(slab)
            for block in range(image * queries, end, _BLOCK):
                stop, group = min(block + _BLOCK, end), 0
                for query in range(block, stop):
                    for first in range(0, samples, LANES):
                        at = (query * heads + head) * samples + first
                        across, down, _, _ = _locate(
                            cells, group, locations, at, samples - first, sides, table, first
                        )
                        _store_shares(shares, group, across, down, load_first(weights, at, samples - first))
                        group += 1
                group = 0
                for query in range(block, stop):
                    _prefetch_query(
                        locations, weights, upstream, (query + _BLOCK) * heads + head, sizes, channel
                    )
                    at = (query * heads + head) * channels + channel
                    low, high = (
                        load_first(upstream, at, count),
                        load_first(upstream, at + LANES, count - LANES),
                    )
                    for first in range(0, samples, LANES):
                        for lane in range(min(samples - first, LANES)):
                            upper, lower = _cells_of(cells, group, lane)
                            a, b, c, d = _shares_of(shares, group, lane)
                            _add_to_cell(slab, upper, low, high, a)
                            _add_to_cell(slab, upper + _CELL, low, high, b)
                            _add_to_cell(slab, lower, low, high, c)
                            _add_to_cell(slab, lower + _CELL, low, high, d)
                        group += 1
            _empty_slab(
                slab,
                grad_value,
                (image * length * heads + head) * channels + channel,
                heads * channels,
                count,
                levels,
            )
        task = take(queue)


@step
def _empty_slab(slab: Array, grad_value: Array, at: int, stride: int, count: int, levels: Array) -> None:
    for level in range(0, len(levels), 4):
        width, target = levels[level], at + levels[level + 3] * stride
        for y in range(levels[level + 1]):
            source = (levels[level + 2] + y * (width + 1)) * _CELL
            for _ in range(width):
                prefetch(grad_value, target + 16 * stride)
                prefetch(grad_value, target + 16 * stride + LANES)
                store_first(grad_value, target, load(slab, source), count)
                store_first(grad_value, target + LANES, load(slab, source + LANES), count - LANES)
                source, target = source + _CELL, target + stride


@step
def _dot(slab: Array, at: int, low: Any, high: Any) -> Any:
    return fma(load(slab, at + LANES), high, load(slab, at) * low)


@step
def _accumulate(target: Array, at: int, vector: Any, count: int, adds: bool) -> None:
    store_first(target, at, vector + load_first(target, at, count) if adds else vector, count)


@kernel
def _sample_gradients(
    queue: Array,
    grad_locations: Array,
    grad_weights: Array,
    upstream: Array,
    value: Array,
    locations: Array,
    weights: Array,
    sides: Array,
    table: Array,
    levels: Array,
    sizes: Any,
) -> None:
    """Both gradients follow from the dot products of the upstream gradient with a sample's four corners."""
    images, length, queries, heads, channels, samples, slab_cells = sizes
    tile = LANES * LANES
    slab, cells, products = scratch(value, slab_cells * _CELL), indices(2 * LANES), scratch(value, 4 * tile)
    clear(slab)
    clear(products)
    task = take(queue)
    while task < images * heads:
        image, head = task // heads, task % heads
        for channel in range(0, channels, _CELL):
            count = channels - channel
            _fill_slab(
                slab,
                value,
                (image * length * heads + head) * channels + channel,
                heads * channels,
                count,
                levels,
            )
            for query in range(image * queries, (image + 1) * queries):
                row, ahead = query * heads + head, (query + _BLOCK) * heads + head
                _prefetch_query(locations, weights, upstream, ahead, sizes, channel)
                _prefetch_query(grad_locations, grad_weights, upstream, ahead, sizes, channel)
                at = row * channels + channel
                low, high = load_first(upstream, at, count), load_first(upstream, at + LANES, count - LANES)
                for first in range(0, samples, LANES):
                    at, left = row * samples + first, samples - first
                    across, down, near, _ = _locate(cells, 0, locations, at, left, sides, table, first)
                    for lane in range(min(left, LANES)):
                        upper, lower = _cells_of(cells, 0, lane)
                        store(products, lane * LANES, _dot(slab, upper, low, high))
                        store(products, lane * LANES + tile, _dot(slab, upper + _CELL, low, high))
                        store(products, lane * LANES + 2 * tile, _dot(slab, lower, low, high))
                        store(products, lane * LANES + 3 * tile, _dot(slab, lower + _CELL, low, high))
                    a, b = row_sums(products, 0), row_sums(products, tile)
                    c, d = row_sums(products, 2 * tile), row_sums(products, 3 * tile)
                    above, below = a * (1 - across) + b * across, c * (1 - across) + d * across
                    weight = load_first(weights, at, left)
                    along_x = ((b - a) * (1 - down) + (d - c) * down) * weight * load(sides, first)
                    along_y = (below - above) * weight * load(sides, (len(sides) >> 1) + first)
                    front, back = interleave(where(near, along_x, 0), where(near, along_y, 0))
                    _accumulate(grad_weights, at, above * (1 - down) + below * down, left, channel > 0)
                    _accumulate(grad_locations, 2 * at, front, 2 * left, channel > 0)
                    _accumulate(grad_locations, 2 * at + LANES, back, 2 * left - LANES, channel > 0)
        task = take(queue)
