"""Average pooling of RoIs, with or without offsets: RoIAlign and DeformRoIPool."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from mmops.backends.cpu import _memory, _pooling, _staging, _threads
from mmops.backends.cpu._bins import Pooling, X, Y, axis_weights, bin_axis, max_taps, roi_axis
from mmops.backends.cpu._jit import kernel, step
from mmops.backends.cpu._memory import Array, flat
from mmops.backends.cpu._scratch import clear, indices, scratch
from mmops.backends.cpu._simd import LANES, fma, lane_sum, load, load_first, splat, store, transpose_tile
from mmops.backends.cpu._staging import read_rows, window_of, write_rows
from mmops.backends.cpu._threads import take


def forward(input: Tensor, rois: Tensor, offset: Tensor | None, fields: Any) -> Tensor:
    (boxes, shifts), call = _coordinates(rois, offset), Pooling(*fields)
    rows, planes = _staging.rows_or_window(input, boxes, call.scale, shifts, call.gamma)
    count, size = len(boxes) // 5, (call.bins_y, call.bins_x)
    order = _pooling.nearby_order(boxes, call.scale) if count > LANES else None
    arrays = rows, planes, boxes, shifts
    return _pooling.pool(_pool, input, count, size, *arrays, fields, order=order, alone=len(planes) > 0)


def input_gradient(
    grad_output: Tensor, input: Tensor, rois: Tensor, offset: Tensor | None, fields: Any
) -> Tensor:
    boxes, shifts = _coordinates(rois, offset)
    order = _pooling.nearby_order(boxes, Pooling(*fields).scale)
    return _pooling.spread(_spread, grad_output, input, order, boxes, shifts, fields)


def offset_gradient(grad_output: Tensor, input: Tensor, rois: Tensor, offset: Tensor, fields: Any) -> Tensor:
    (boxes, shifts), call = _coordinates(rois, offset), Pooling(*fields)
    rows = _staging.pixel_rows(input, boxes, call.scale, shifts, call.gamma)
    gradient = _memory.empty(offset.shape, rois.dtype)
    arrays = flat(gradient), flat(grad_output), _staging.layout_of(grad_output), rows, boxes, shifts
    order = _pooling.nearby_order(boxes, call.scale)
    _threads.run(_slopes, _pooling.threads_for(grad_output), *arrays, fields, order=order)
    return gradient.to(offset.dtype)


def _coordinates(rois: Tensor, offset: Tensor | None) -> tuple[Array, Array]:
    boxes = flat(rois)
    return boxes, boxes[:0] if offset is None else flat(offset).astype(boxes.dtype, copy=False)


@step
def _weigh_bin(
    taps: Any,
    slopes: Any,
    strides: tuple[int, int],
    rois: Array,
    offset: Array,
    roi: int,
    bin: int,
    axes: Any,
    call: Pooling,
) -> tuple[int, int, int, int]:
    """Return where the row taps and the column taps of a bin start and end. A NaN bin ends before it starts.

    `taps` has a slot for the rows, then one for each column of bins. With no offsets those are reused.
    """
    pixels, weights, counts = taps
    (axis_y, reach_y), (axis_x, reach_x) = axes
    bins, row, column = call.bins_y * call.bins_x, bin // call.bins_x, bin % call.bins_x
    moved, zero = len(offset) > 0, rois.dtype.type(0)
    slot = 1 if moved else 1 + column
    at = slot * max_taps(call)
    if moved or column == 0:
        axis = bin_axis(axis_y, row, reach_y * offset[(2 * roi + Y) * bins + bin] if moved else zero, rois)
        counts[0] = axis_weights(pixels, weights, slopes, 0, axis, call.height, strides[0], call.ratio, rois)
    if moved or row == 0:
        axis = bin_axis(axis_x, column, reach_x * offset[(2 * roi + X) * bins + bin] if moved else zero, rois)
        counts[slot] = axis_weights(
            pixels, weights, slopes, at, axis, call.width, strides[1], call.ratio, rois
        )
    return 0, -1 if counts[slot] < 0 else counts[0], at, at + counts[slot]


@step
def accumulate_bin(
    tile: Array, at: int, rows: Array, origin: int, channels: int, taps: Any, spans: Any
) -> None:
    """Sum a bin's pixels, 128 channels at a time: eight sums hide the latency of a multiply-add."""
    pixels, weights, _ = taps
    start = splat(rows, 0.0 if spans[1] >= 0 else math.nan)
    whole = channels - channels % (8 * LANES)
    for channel in range(0, whole, 8 * LANES):
        s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = start
        for y in range(spans[0], spans[1]):
            for x in range(spans[2], spans[3]):
                weight, pixel = weights[y] * weights[x], origin + channel + pixels[y] + pixels[x]
                s0, s1 = fma(load(rows, pixel), weight, s0), fma(load(rows, pixel + 16), weight, s1)
                s2, s3 = fma(load(rows, pixel + 32), weight, s2), fma(load(rows, pixel + 48), weight, s3)
                s4, s5 = fma(load(rows, pixel + 64), weight, s4), fma(load(rows, pixel + 80), weight, s5)
                s6, s7 = fma(load(rows, pixel + 96), weight, s6), fma(load(rows, pixel + 112), weight, s7)
        sums = (s0, s1, s2, s3, s4, s5, s6, s7)
        for vector in range(8):
            store(tile, at + channel + vector * LANES, sums[vector])
    for channel in range(whole, channels, LANES):
        total = start
        for y in range(spans[0], spans[1]):
            for x in range(spans[2], spans[3]):
                values = load_first(rows, origin + channel + pixels[y] + pixels[x], channels - channel)
                total = fma(values, weights[y] * weights[x], total)
        store(tile, at + channel, total)


@step
def _read_window(
    window: Array, planes: Array, rois: Array, offset: Array, roi: int, call: Pooling
) -> tuple[int, int]:
    """Transpose the pixels that an RoI can read. Return where pixel 0, 0 would be, and a row's length."""
    (top, bottom), (left, right) = window_of(
        rois, offset, roi, call.height, call.width, call.scale, call.gamma
    )
    pitch, pixels = (right - left) * call.channels, call.height * call.width
    for channel in range(0, call.channels, LANES):
        plane, count = (
            (int(rois[5 * roi]) * call.channels + channel) * pixels,
            min(call.channels - channel, LANES),
        )
        for y in range(top, bottom):
            for x in range(left, right, LANES):
                to = (y - top) * pitch + (x - left) * call.channels + channel
                transpose_tile(
                    window,
                    to,
                    call.channels,
                    planes,
                    plane + y * call.width + x,
                    pixels,
                    count,
                    min(right - x, LANES),
                )
    return -top * pitch - left * call.channels, pitch


@kernel
def _pool(
    queue: Array,
    pooled: Array,
    layout: Any,
    rows: Array,
    planes: Array,
    rois: Array,
    offset: Array,
    fields: Any,
) -> None:
    """`rows` and `planes` are what `rows_or_window` returned."""
    call = Pooling(*fields)
    channels, bins, slots = call.channels, call.bins_y * call.bins_x, 1 + call.bins_x
    stride = -(-channels // LANES) * LANES
    tile = scratch(rows, LANES * stride)
    taps = indices(slots * max_taps(call)), scratch(rows, slots * max_taps(call)), indices(slots)
    roi = take(queue)
    while 5 * roi < len(rois):
        axes = roi_axis(rois, roi, Y, call), roi_axis(rois, roi, X, call)
        origin, pitch = int(rois[5 * roi]) * call.height * call.width * channels, call.width * channels
        if len(planes):
            origin, pitch = _read_window(rows, planes, rois, offset, roi, call)
        for first in range(0, bins, LANES):
            last = min(first + LANES, bins)
            for bin in range(first, last):
                spans = _weigh_bin(taps, None, (pitch, channels), rois, offset, roi, bin, axes, call)
                accumulate_bin(tile, (bin - first) * stride, rows, origin, channels, taps, spans)
            write_rows(tile, stride, pooled, layout, roi, (first, last), (0, channels))
        roi = take(queue)


@step
def spread_bin(sums: Array, tile: Array, at: int, channels: int, taps: Any, spans: Any) -> None:
    pixels, weights, _ = taps
    for y in range(spans[0], spans[1]):
        for x in range(spans[2], spans[3]):
            weight, pixel = weights[y] * weights[x], pixels[y] + pixels[x]
            for channel in range(0, channels, LANES):
                store(
                    sums, pixel + channel, fma(load(tile, at + channel), weight, load(sums, pixel + channel))
                )


@kernel
def _spread(
    queue: Array,
    sums: Array,
    block: int,
    gradient: Array,
    layout: Any,
    upstream: Array,
    upstream_layout: Any,
    order: Array,
    rois: Array,
    offset: Array,
    fields: Any,
) -> None:
    call = Pooling(*fields)
    bins, slots, blocks = call.bins_y * call.bins_x, 1 + call.bins_x, -(-call.channels // block)
    strides, tile = (call.width * block, block), scratch(sums, LANES * block)
    taps = indices(slots * max_taps(call)), scratch(sums, slots * max_taps(call)), indices(slots)
    task = take(queue)
    while task < call.images * blocks:
        image, channel = task // blocks, task % blocks * block
        channels = channel, min(channel + block, call.channels)
        clear(sums)
        clear(tile)
        for roi in order:
            if int(rois[5 * roi]) != image:
                continue
            axes = roi_axis(rois, roi, Y, call), roi_axis(rois, roi, X, call)
            for first in range(0, bins, LANES):
                last = min(first + LANES, bins)
                read_rows(tile, block, upstream, upstream_layout, roi, (first, last), channels)
                for bin in range(first, last):
                    spans = _weigh_bin(taps, None, strides, rois, offset, roi, bin, axes, call)
                    spread_bin(sums, tile, (bin - first) * block, channels[1] - channel, taps, spans)
        write_rows(sums, block, gradient, layout, image, (0, call.height * call.width), channels)
        task = take(queue)


@step
def _bin_slopes(
    tile: Array, at: int, rows: Array, origin: int, channels: int, taps: Any, slopes: Array, spans: Any
) -> tuple[Any, Any]:
    """Return the derivatives of the loss by a bin's y and x."""
    pixels, weights, _ = taps
    by_y = by_x = splat(rows, 0)
    for y in range(spans[0], spans[1]):
        for x in range(spans[2], spans[3]):
            pixel, dot = origin + pixels[y] + pixels[x], splat(rows, 0)
            for channel in range(0, channels, LANES):
                dot = fma(
                    load_first(rows, pixel + channel, channels - channel), load(tile, at + channel), dot
                )
            by_y, by_x = fma(dot, slopes[y] * weights[x], by_y), fma(dot, weights[y] * slopes[x], by_x)
    return lane_sum(by_y), lane_sum(by_x)


@kernel
def _slopes(
    queue: Array,
    gradient: Array,
    upstream: Array,
    layout: Any,
    rows: Array,
    rois: Array,
    offset: Array,
    fields: Any,
) -> None:
    call = Pooling(*fields)
    channels, bins = call.channels, call.bins_y * call.bins_x
    strides = call.width * channels, channels
    stride = -(-channels // LANES) * LANES
    tile, slopes = scratch(rows, LANES * stride), scratch(rows, 2 * max_taps(call))
    taps = indices(2 * max_taps(call)), scratch(rows, 2 * max_taps(call)), indices(2)
    clear(tile)
    roi = take(queue)
    while 5 * roi < len(rois):
        axes = roi_axis(rois, roi, Y, call), roi_axis(rois, roi, X, call)
        origin = int(rois[5 * roi]) * call.height * call.width * channels
        for first in range(0, bins, LANES):
            last = min(first + LANES, bins)
            read_rows(tile, stride, upstream, layout, roi, (first, last), (0, channels))
            for bin in range(first, last):
                spans = _weigh_bin(taps, slopes, strides, rois, offset, roi, bin, axes, call)
                by_y, by_x = _bin_slopes(
                    tile, (bin - first) * stride, rows, origin, channels, taps, slopes, spans
                )
                gradient[(2 * roi + Y) * bins + bin] = by_y * axes[0][1] if by_y != 0 else 0
                gradient[(2 * roi + X) * bins + bin] = by_x * axes[1][1] if by_x != 0 else 0
        roi = take(queue)
