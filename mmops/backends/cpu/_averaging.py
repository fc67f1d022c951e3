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
from mmops.backends.cpu._simd import LANES, fma, lane_sum, load, load_first, splat, store
from mmops.backends.cpu._staging import read_rows, write_rows
from mmops.backends.cpu._threads import take


def forward(input: Tensor, rois: Tensor, offset: Tensor | None, call: Any) -> Tensor:
    boxes, shifts = _coordinates(rois, offset)
    rows = _staging.pixel_rows(input, boxes, call[6], shifts, call[9])
    return _pooling.pool(_pool, input, len(boxes) // 5, call[4:6], rows, boxes, shifts, call)


def input_gradient(
    grad_output: Tensor, input: Tensor, rois: Tensor, offset: Tensor | None, call: Any
) -> Tensor:
    return _pooling.spread(_spread, grad_output, input, *_coordinates(rois, offset), call)


def offset_gradient(grad_output: Tensor, input: Tensor, rois: Tensor, offset: Tensor, call: Any) -> Tensor:
    boxes, shifts = _coordinates(rois, offset)
    rows = _staging.pixel_rows(input, boxes, call[6], shifts, call[9])
    gradient = _memory.empty(offset.shape, rois.dtype)
    upstream = flat(grad_output), _staging.layout_of(grad_output)
    _threads.run(
        _slopes, _pooling.threads_for(grad_output), flat(gradient), *upstream, rows, boxes, shifts, call
    )
    return gradient.to(offset.dtype)


def _coordinates(rois: Tensor, offset: Tensor | None) -> tuple[Array, Array]:
    boxes = flat(rois)
    return boxes, boxes[:0] if offset is None else flat(offset.to(rois.dtype))


@step
def _weigh_bin(
    taps: Any,
    slopes: Any,
    stride: int,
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
        counts[0] = axis_weights(
            pixels, weights, slopes, 0, axis, call.height, call.width * stride, call.ratio, rois
        )
    if moved or row == 0:
        axis = bin_axis(axis_x, column, reach_x * offset[(2 * roi + X) * bins + bin] if moved else zero, rois)
        counts[slot] = axis_weights(pixels, weights, slopes, at, axis, call.width, stride, call.ratio, rois)
    return 0, -1 if counts[slot] < 0 else counts[0], at, at + counts[slot]


@step
def _accumulate_bin(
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


@kernel
def _pool(
    queue: Array, pooled: Array, layout: Any, rows: Array, rois: Array, offset: Array, fields: Any
) -> None:
    call = Pooling(*fields)
    channels, bins, slots = call.channels, call.bins_y * call.bins_x, 1 + call.bins_x
    stride = -(-channels // LANES) * LANES
    tile = scratch(rows, LANES * stride)
    taps = indices(slots * max_taps(call)), scratch(rows, slots * max_taps(call)), indices(slots)
    roi = take(queue)
    while 5 * roi < len(rois):
        axes = roi_axis(rois, roi, Y, call), roi_axis(rois, roi, X, call)
        origin = int(rois[5 * roi]) * call.height * call.width * channels
        for first in range(0, bins, LANES):
            last = min(first + LANES, bins)
            for bin in range(first, last):
                spans = _weigh_bin(taps, None, channels, rois, offset, roi, bin, axes, call)
                _accumulate_bin(tile, (bin - first) * stride, rows, origin, channels, taps, spans)
            write_rows(tile, stride, pooled, layout, roi, (first, last), (0, channels))
        roi = take(queue)


@step
def _spread_bin(sums: Array, tile: Array, at: int, channels: int, taps: Any, spans: Any) -> None:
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
    rois: Array,
    offset: Array,
    fields: Any,
) -> None:
    call = Pooling(*fields)
    bins, slots, blocks = call.bins_y * call.bins_x, 1 + call.bins_x, -(-call.channels // block)
    tile = scratch(sums, LANES * block)
    taps = indices(slots * max_taps(call)), scratch(sums, slots * max_taps(call)), indices(slots)
    task = take(queue)
    while task < call.images * blocks:
        image, channel = task // blocks, task % blocks * block
        channels = channel, min(channel + block, call.channels)
        clear(sums)
        clear(tile)
        for roi in range(len(rois) // 5):
            if int(rois[5 * roi]) != image:
                continue
            axes = roi_axis(rois, roi, Y, call), roi_axis(rois, roi, X, call)
            for first in range(0, bins, LANES):
                last = min(first + LANES, bins)
                read_rows(tile, block, upstream, upstream_layout, roi, (first, last), channels)
                for bin in range(first, last):
                    spans = _weigh_bin(taps, None, block, rois, offset, roi, bin, axes, call)
                    _spread_bin(sums, tile, (bin - first) * block, channels[1] - channel, taps, spans)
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
                spans = _weigh_bin(taps, slopes, channels, rois, offset, roi, bin, axes, call)
                by_y, by_x = _bin_slopes(
                    tile, (bin - first) * stride, rows, origin, channels, taps, slopes, spans
                )
                gradient[(2 * roi + Y) * bins + bin] = by_y * axes[0][1] if by_y != 0 else 0
                gradient[(2 * roi + X) * bins + bin] = by_x * axes[1][1] if by_x != 0 else 0
        roi = take(queue)
