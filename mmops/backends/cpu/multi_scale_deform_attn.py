"""Deformable attention, one head of one image at a time.

Backward makes two passes over one slab: it reads the values, and then it sums their gradient.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._attention.slabs import (
    BLOCK,
    CELL,
    Problem,
    cells_of,
    copy_maps,
    load_pair,
    locate,
    locate_block,
    plan,
    prefetch_next_block,
    shares_of,
    store_pair,
)
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import Array, flat
from mmops.backends.cpu._runtime.scratch import clear, indices, scratch
from mmops.backends.cpu._runtime.threads import run_tasks, take
from mmops.backends.cpu._simd.lanes import interleave, row_sums
from mmops.backends.cpu._simd.vectors import (
    LANES,
    fma,
    load,
    load_first,
    splat,
    store,
    store_first,
    where,
)

_TILE = LANES * LANES


@backend.kernel("multi_scale_deform_attn", dtypes=memory.ALL_DTYPES)
def multi_scale_deform_attn(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> Tensor:
    wide, locations, weights = _in_one_precision(value, locations, weights)
    images, _, heads, channels = value.shape
    output = memory.empty((images, weights.shape[1], heads * channels), wide.dtype)
    threads, problem = plan(wide, shapes, starts, locations, weights)
    run_tasks(_attend, threads, flat(output), flat(wide), problem, -(-threads // (images * heads)))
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
    threads, problem = plan(inputs[0], shapes, starts, *inputs[1:])
    threads, upstream = min(threads, value.shape[0] * value.shape[2]), flat(grad_output.to(inputs[0].dtype))
    grads: list[Any] = [None] * 3
    if needs_grad[0]:
        grads[0] = memory.empty(value.shape, inputs[0].dtype)
        run_tasks(_value_gradient, threads, flat(grads[0]), upstream, problem)
    if any(needs_grad[1:]):
        grads[1:] = [memory.empty(each.shape, each.dtype) for each in inputs[1:]]
        run_tasks(_sample_gradients, threads, *map(flat, grads[1:]), upstream, flat(inputs[0]), problem)
    originals = value, locations, weights
    return [
        grad if grad is None else grad.to(like.dtype) for grad, like in zip(grads, originals, strict=True)
    ]


def _in_one_precision(*tensors: Tensor) -> tuple[Tensor, ...]:
    is_double = any(each.dtype is torch.float64 for each in tensors)
    return tuple(each.double() for each in tensors) if is_double else tensors


@step
def _blend(slab: Array, cell: int, shares: Any, sums: Any) -> tuple[Any, Any]:
    """Add a cell and the one on its right to `sums`."""
    low = fma(load(slab, cell + CELL), shares[1], load(slab, cell) * shares[0])
    high = fma(load(slab, cell + CELL + LANES), shares[1], load(slab, cell + LANES) * shares[0])
    return sums[0] + low, sums[1] + high


@kernel
def _attend(queue: Array, output: Array, value: Array, problem: Problem, parts: int) -> None:
    """Where there are more threads than heads, each head's queries are cut into `parts`."""
    heads, queries, channels, samples = problem.heads, problem.queries, problem.channels, problem.samples
    slab, zero = scratch(value, problem.slab_size), splat(value, 0)
    cells, shares = indices(2 * BLOCK * problem.padded), scratch(value, 4 * BLOCK * problem.padded)
    clear(slab)
    task = take(queue)
    while task < problem.images * heads * parts:
        image, head, part = task // parts // heads, task // parts % heads, task % parts
        begin = (image * queries + part * queries // parts) * heads + head
        end = (image * queries + (part + 1) * queries // parts) * heads
        for channel in range(0, channels, CELL):
            copy_maps(problem, slab, value, image, head * channels + channel, channels - channel, True)
            for block in range(begin, end, BLOCK * heads):
                stop, group = min(block + BLOCK * heads, end), 0
                locate_block(problem, cells, shares, block, stop)
                for row in range(block, stop, heads):
                    prefetch_next_block(problem, problem.locations, problem.weights, output, row, channel)
                    above = below = (zero, zero)
                    for first in range(0, samples, LANES):
                        for lane in range(min(samples - first, LANES)):
                            upper, lower = cells_of(cells, group, lane)
                            above = _blend(slab, upper, shares_of(shares, group, lane, 0), above)
                            below = _blend(slab, lower, shares_of(shares, group, lane, 1), below)
                        group += 1
                    total = above[0] + below[0], above[1] + below[1]
                    store_pair(output, row * channels + channel, total, channels - channel)
        task = take(queue)


@step
def _spread(slab: Array, cell: int, shares: Any, gradient: Any) -> None:
    """Add to a cell and to the one on its right."""
    for side in range(2):
        at = cell + side * CELL
        store(slab, at, fma(gradient[0], shares[side], load(slab, at)))
        store(slab, at + LANES, fma(gradient[1], shares[side], load(slab, at + LANES)))


@kernel
def _value_gradient(queue: Array, grad_value: Array, upstream: Array, problem: Problem) -> None:
    """What falls on the slab's borders is dropped."""
    heads, queries, channels, samples = problem.heads, problem.queries, problem.channels, problem.samples
    slab = scratch(upstream, problem.slab_size)
    cells, shares = indices(2 * BLOCK * problem.padded), scratch(upstream, 4 * BLOCK * problem.padded)
    task = take(queue)
    while task < problem.images * heads:
        image, head = task // heads, task % heads
        end = (image + 1) * queries * heads
        for channel in range(0, channels, CELL):
            clear(slab)
            for block in range(image * queries * heads + head, end, BLOCK * heads):
                stop, group = min(block + BLOCK * heads, end), 0
                locate_block(problem, cells, shares, block, stop)
                for row in range(block, stop, heads):
                    prefetch_next_block(problem, problem.locations, problem.weights, upstream, row, channel)
                    gradient = load_pair(upstream, row * channels + channel, channels - channel)
                    for first in range(0, samples, LANES):
                        for lane in range(min(samples - first, LANES)):
                            upper, lower = cells_of(cells, group, lane)
                            _spread(slab, upper, shares_of(shares, group, lane, 0), gradient)
                            _spread(slab, lower, shares_of(shares, group, lane, 1), gradient)
                        group += 1
            copy_maps(problem, slab, grad_value, image, head * channels + channel, channels - channel, False)
        task = take(queue)


@step
def _products(slab: Array, cell: int, gradient: Any) -> Any:
    return fma(load(slab, cell + LANES), gradient[1], load(slab, cell) * gradient[0])


@step
def _corner_dots(slab: Array, cells: Array, count: int, gradient: Any, products: Array) -> Any:
    """Return the dot products of `gradient` with the four corners, row by row, of `count` samples."""
    for lane in range(count):
        upper, lower = cells_of(cells, 0, lane)
        store(products, lane * LANES, _products(slab, upper, gradient))
        store(products, lane * LANES + _TILE, _products(slab, upper + CELL, gradient))
        store(products, lane * LANES + 2 * _TILE, _products(slab, lower, gradient))
        store(products, lane * LANES + 3 * _TILE, _products(slab, lower + CELL, gradient))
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
    queue: Array, grad_locations: Array, grad_weights: Array, upstream: Array, value: Array, problem: Problem
) -> None:
    heads, queries, channels, samples = problem.heads, problem.queries, problem.channels, problem.samples
    slab, cells, products = scratch(value, problem.slab_size), indices(2 * LANES), scratch(value, 4 * _TILE)
    clear(slab)
    clear(products)
    task = take(queue)
    while task < problem.images * heads:
        image, head = task // heads, task % heads
        for channel in range(0, channels, CELL):
            copy_maps(problem, slab, value, image, head * channels + channel, channels - channel, True)
            for row in range(image * queries * heads + head, (image + 1) * queries * heads, heads):
                prefetch_next_block(problem, problem.locations, problem.weights, upstream, row, channel)
                prefetch_next_block(problem, grad_locations, grad_weights, upstream, row, channel)
                gradient = load_pair(upstream, row * channels + channel, channels - channel)
                for first in range(0, samples, LANES):
                    at, count = row * samples + first, samples - first
                    across, down, near, weight = locate(problem, cells, 0, row, first)
                    a, b, c, d = _corner_dots(slab, cells, min(count, LANES), gradient, products)
                    above, below = a * (1 - across) + b * across, c * (1 - across) + d * across
                    along_x = ((b - a) * (1 - down) + (d - c) * down) * weight * load(problem.sides, first)
                    along_y = (below - above) * weight * load(problem.sides, problem.padded + first)
                    front, back = interleave(where(near, along_x, 0), where(near, along_y, 0))
                    _accumulate(grad_weights, at, above * (1 - down) + below * down, count, channel > 0)
                    _accumulate(grad_locations, 2 * at, front, 2 * count, channel > 0)
                    _accumulate(grad_locations, 2 * at + LANES, back, 2 * count - LANES, channel > 0)
        task = take(queue)
