"""Deformable attention, one head of one image at a time.

Backward is two kernels. One scatters the value's gradient into a packed buffer, and the other reads packed
values to differentiate the samples.

A step that takes `pixel` is called with each of its two values as a constant, and so is compiled for each.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._attention.packing import (
    PIXEL,
    Attention,
    Pixel,
    copy_packed,
    load_pair,
    plan,
    store_pair,
)
from mmops.backends.cpu._attention.sampling import (
    BLOCK,
    LOWER,
    UPPER,
    corners_of,
    locate,
    locate_block,
    prefetch_next_block,
    weights_of,
)
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import Array, flat
from mmops.backends.cpu._runtime.scratch import clear, indices, scratch
from mmops.backends.cpu._runtime.threads import run_tasks, take
from mmops.backends.cpu._simd import (
    LANES,
    Real,
    Vector,
    fma,
    interleave,
    load,
    load_first,
    row_sums,
    splat,
    store,
    store_first,
    where,
)

_SQUARE = LANES * LANES


@backend.kernel("multi_scale_deform_attn", dtypes=memory.ALL_DTYPES)
def multi_scale_deform_attn(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> Tensor:
    dtype = value.dtype
    value, locations, weights = _in_one_precision(value, locations, weights)
    images, _, heads, channels = value.shape
    output = memory.empty((images, weights.shape[1], heads * channels), value.dtype)
    threads, call = plan(value, shapes, starts, locations, weights)
    parts = -(-threads // (images * heads))
    order = _far_apart(images * heads * parts, threads)
    run_tasks(_attend, threads, flat(output), flat(value), call, parts, order=order)
    return output.to(dtype)


@multi_scale_deform_attn.backward(deterministic=True)
def multi_scale_deform_attn_backward(
    grad_output: Tensor,
    value: Tensor,
    shapes: Tensor,
    starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    *,
    needs_grad: Sequence[bool],
) -> list[Tensor | None]:
    dtypes = value.dtype, locations.dtype, weights.dtype
    value, locations, weights = _in_one_precision(value, locations, weights)
    threads, call = plan(value, shapes, starts, locations, weights)
    threads, upstream = min(threads, call.images * call.heads), flat(grad_output.to(value.dtype))
    order = _far_apart(call.images * call.heads, threads)
    grad_value = grad_locations = grad_weights = None
    if needs_grad[0]:
        grad_value = memory.empty(value.shape, value.dtype)
        run_tasks(_value_gradient, threads, flat(grad_value), upstream, call, order=order)
    if any(needs_grad[1:]):
        grad_locations, grad_weights = (memory.empty(each.shape, each.dtype) for each in (locations, weights))
        arrays = flat(grad_locations), flat(grad_weights), upstream, flat(value)
        run_tasks(_sample_gradients, threads, *arrays, call, order=order)
    grads = grad_value, grad_locations, grad_weights
    return [None if grad is None else grad.to(dtype) for grad, dtype in zip(grads, dtypes, strict=True)]


def _far_apart(tasks: int, threads: int) -> Array | None:
    """Order the tasks so that those which run together have distant heads, and share no cache line."""
    return np.argsort(np.arange(tasks) % -(-tasks // threads), kind="stable") if threads > 1 else None


def _in_one_precision(*tensors: Tensor) -> tuple[Tensor, ...]:
    is_double = any(each.dtype is torch.float64 for each in tensors)
    return tuple(each.double() for each in tensors) if is_double else tensors


@step
def _gather(packed: Array, at: int, weights: tuple[Real, Real], sums: Pixel, pixel: int) -> Pixel:
    """Add a pixel and the one on its right to `sums`."""
    (left, right), (low, high) = weights, sums
    low += fma(load(packed, at + pixel), right, load(packed, at) * left)
    if pixel > LANES:
        high += fma(load(packed, at + pixel + LANES), right, load(packed, at + LANES) * left)
    return low, high


@step
def _gather_row(packed: Array, corners: Array, weights: Array, group: int, samples: int, pixel: int) -> Pixel:
    """Sum the samples of a row, whose first group is `group`."""
    zero = splat(packed, 0)
    above = below = (zero, zero)
    for first in range(0, samples, LANES):
        for lane in range(min(samples - first, LANES)):
            upper, lower = corners_of(corners, group, lane)
            above = _gather(packed, upper, weights_of(weights, group, lane, UPPER), above, pixel)
            below = _gather(packed, lower, weights_of(weights, group, lane, LOWER), below, pixel)
        group += 1
    return above[0] + below[0], above[1] + below[1]


@kernel
def _attend(queue: Array, output: Array, value: Array, call: Attention, parts: int) -> None:
    """A task is one head of one image. Where threads outnumber those, its queries are cut into `parts`."""
    heads, queries, channels, samples = call.heads, call.queries, call.channels, call.samples
    packed = scratch(value, call.packed_size)
    corners, weights = (
        indices(2 * BLOCK * call.padded_samples),
        scratch(value, 4 * BLOCK * call.padded_samples),
    )
    clear(packed)
    task = take(queue)
    while task < call.images * heads * parts:
        image, head, part = task // parts // heads, task // parts % heads, task % parts
        begin = (image * queries + part * queries // parts) * heads + head
        end = (image * queries + (part + 1) * queries // parts) * heads
        for channel in range(0, channels, PIXEL):
            copy_packed(call, packed, value, image, head * channels + channel, channels - channel, True)
            for block in range(begin, end, BLOCK * heads):
                stop, group = min(block + BLOCK * heads, end), 0
                locate_block(call, corners, weights, block, stop)
                for row in range(block, stop, heads):
                    prefetch_next_block(call, call.locations, call.weights, output, row, channel)
                    if call.pixel == LANES:
                        total = _gather_row(packed, corners, weights, group, samples, LANES)
                    else:
                        total = _gather_row(packed, corners, weights, group, samples, PIXEL)
                    group += call.padded_samples // LANES
                    store_pair(output, row * channels + channel, total, channels - channel)
        task = take(queue)


@step
def _scatter(packed: Array, at: int, weights: tuple[Real, Real], gradient: Pixel, pixel: int) -> None:
    """Add to a pixel and to the one on its right."""
    low, high = gradient
    for side in range(2):
        start = at + side * pixel
        store(packed, start, fma(low, weights[side], load(packed, start)))
        if pixel > LANES:
            store(packed, start + LANES, fma(high, weights[side], load(packed, start + LANES)))


@step
def _scatter_row(
    packed: Array, corners: Array, weights: Array, group: int, samples: int, gradient: Pixel, pixel: int
) -> None:
    for first in range(0, samples, LANES):
        for lane in range(min(samples - first, LANES)):
            upper, lower = corners_of(corners, group, lane)
            _scatter(packed, upper, weights_of(weights, group, lane, UPPER), gradient, pixel)
            _scatter(packed, lower, weights_of(weights, group, lane, LOWER), gradient, pixel)
        group += 1


@kernel
def _value_gradient(queue: Array, grad_value: Array, upstream: Array, call: Attention) -> None:
    """What falls on the padding is dropped."""
    heads, queries, channels, samples = call.heads, call.queries, call.channels, call.samples
    packed, corners = scratch(upstream, call.packed_size), indices(2 * BLOCK * call.padded_samples)
    weights = scratch(upstream, 4 * BLOCK * call.padded_samples)
    task = take(queue)
    while task < call.images * heads:
        image, head = task // heads, task % heads
        end = (image + 1) * queries * heads
        for channel in range(0, channels, PIXEL):
            clear(packed)
            for block in range(image * queries * heads + head, end, BLOCK * heads):
                stop, group = min(block + BLOCK * heads, end), 0
                locate_block(call, corners, weights, block, stop)
                for row in range(block, stop, heads):
                    prefetch_next_block(call, call.locations, call.weights, upstream, row, channel)
                    gradient = load_pair(upstream, row * channels + channel, channels - channel)
                    if call.pixel == LANES:
                        _scatter_row(packed, corners, weights, group, samples, gradient, LANES)
                    else:
                        _scatter_row(packed, corners, weights, group, samples, gradient, PIXEL)
                    group += call.padded_samples // LANES
            copy_packed(call, packed, grad_value, image, head * channels + channel, channels - channel, False)
        task = take(queue)


@step
def _products(packed: Array, at: int, gradient: Pixel, pixel: int) -> Vector:
    low, high = gradient
    products = load(packed, at) * low
    return fma(load(packed, at + LANES), high, products) if pixel > LANES else products


@step
def _multiply_corners(
    products: Array, packed: Array, corners: Array, count: int, gradient: Pixel, pixel: int
) -> None:
    """Store a square of `products` for each of the four corners, with a vector for each sample."""
    for lane in range(count):
        upper, lower = corners_of(corners, 0, lane)
        store(products, lane * LANES, _products(packed, upper, gradient, pixel))
        store(products, lane * LANES + _SQUARE, _products(packed, upper + pixel, gradient, pixel))
        store(products, lane * LANES + 2 * _SQUARE, _products(packed, lower, gradient, pixel))
        store(products, lane * LANES + 3 * _SQUARE, _products(packed, lower + pixel, gradient, pixel))


@step
def _corner_dots(
    packed: Array, corners: Array, count: int, gradient: Pixel, products: Array, is_narrow: bool
) -> tuple[Vector, ...]:
    """Return the dot products of `gradient` with the four corners, row by row, of `count` samples."""
    if is_narrow:
        _multiply_corners(products, packed, corners, count, gradient, LANES)
    else:
        _multiply_corners(products, packed, corners, count, gradient, PIXEL)
    return (
        row_sums(products, 0),
        row_sums(products, _SQUARE),
        row_sums(products, 2 * _SQUARE),
        row_sums(products, 3 * _SQUARE),
    )


@step
def _store_or_add(target: Array, at: int, vector: Vector, count: int, adds: bool) -> None:
    store_first(target, at, vector + load_first(target, at, count) if adds else vector, count)


@kernel
def _sample_gradients(
    queue: Array, grad_locations: Array, grad_weights: Array, upstream: Array, value: Array, call: Attention
) -> None:
    heads, queries, channels, samples = call.heads, call.queries, call.channels, call.samples
    packed, corners, products = (
        scratch(value, call.packed_size),
        indices(2 * LANES),
        scratch(value, 4 * _SQUARE),
    )
    clear(packed)
    clear(products)
    task, is_narrow = take(queue), call.pixel == LANES
    while task < call.images * heads:
        image, head = task // heads, task % heads
        for channel in range(0, channels, PIXEL):
            copy_packed(call, packed, value, image, head * channels + channel, channels - channel, True)
            for row in range(image * queries * heads + head, (image + 1) * queries * heads, heads):
                prefetch_next_block(call, call.locations, call.weights, upstream, row, channel)
                prefetch_next_block(call, grad_locations, grad_weights, upstream, row, channel)
                gradient = load_pair(upstream, row * channels + channel, channels - channel)
                for first in range(0, samples, LANES):
                    at, count = row * samples + first, samples - first
                    right, down, is_near, weight = locate(call, corners, 0, row, first)
                    a, b, c, d = _corner_dots(
                        packed, corners, min(count, LANES), gradient, products, is_narrow
                    )
                    above, below = a * (1 - right) + b * right, c * (1 - right) + d * right
                    by_x = ((b - a) * (1 - down) + (d - c) * down) * weight * load(call.sides, first)
                    by_y = (below - above) * weight * load(call.sides, call.padded_samples + first)
                    front, back = interleave(where(is_near, by_x, 0), where(is_near, by_y, 0))
                    _store_or_add(grad_weights, at, above * (1 - down) + below * down, count, channel > 0)
                    _store_or_add(grad_locations, 2 * at, front, 2 * count, channel > 0)
                    _store_or_add(grad_locations, 2 * at + LANES, back, 2 * count - LANES, channel > 0)
        task = take(queue)
