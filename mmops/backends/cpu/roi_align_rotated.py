"""RoIAlign of rotated regions.

Its weights are not separable, so a bin's samples are merged into one list of pixels, each read once.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from mmops.backends.cpu import _memory, _pooling, _staging, backend
from mmops.backends.cpu._averaging import accumulate_bin, spread_bin
from mmops.backends.cpu._bins import Pooling, bin_axis, sample_at, samples_near_map
from mmops.backends.cpu._jit import kernel, step
from mmops.backends.cpu._memory import Array, flat
from mmops.backends.cpu._scratch import clear, indices, scratch
from mmops.backends.cpu._simd import LANES
from mmops.backends.cpu._staging import read_rows, write_rows
from mmops.backends.cpu._threads import take


@backend.kernel("roi_align_rotated", dtypes=_memory.ALL_DTYPES, memory_format=_pooling.FORMATS)
def roi_align_rotated(
    input: Tensor,
    rois: Tensor,
    output_size: Sequence[int],
    scale: float,
    ratio: int,
    aligned: bool,
    clockwise: bool,
) -> Tensor:
    call, boxes = _pooling.describe(input, output_size, scale, ratio, aligned), flat(rois)
    upright = np.empty(5 * len(rois))
    _enclose(upright, boxes)
    rows = _staging.pixel_rows(input, upright, scale)
    order = _pooling.nearby_order(boxes.reshape(-1, 6)[:, :5], scale)
    return _pooling.pool(_pool, input, len(rois), output_size, rows, boxes, clockwise, call, order=order)


@roi_align_rotated.backward(deterministic=True)
def roi_align_rotated_backward(
    grad_output: Tensor,
    input: Tensor,
    rois: Tensor,
    output_size: Sequence[int],
    scale: float,
    ratio: int,
    aligned: bool,
    clockwise: bool,
) -> Tensor:
    call = _pooling.describe(input, output_size, scale, ratio, aligned)
    order = _pooling.nearby_order(flat(rois).reshape(-1, 6)[:, :5], scale)
    return _pooling.spread(_spread, grad_output, input, order, flat(rois), clockwise, call)


@kernel
def _enclose(upright: Array, rois: Array) -> None:
    """Give each RoI an upright one that holds it at any angle."""
    for roi in range(len(rois) // 6):
        radius = math.hypot(rois[6 * roi + 3], rois[6 * roi + 4]) / 2
        upright[5 * roi] = rois[6 * roi]
        for axis in range(1, 3):
            upright[5 * roi + axis] = rois[6 * roi + axis] - radius
            upright[5 * roi + axis + 2] = rois[6 * roi + axis] + radius


@step
def _side(
    extent: Any, bins: int, centre: Any, along: Any, rois: Array, call: Pooling
) -> tuple[Any, Any, int]:
    """Return the axis of the first bin along one side, and where along it the map starts, and its length."""
    real = rois.dtype.type
    extent = extent if call.aligned else max(extent, real(1))
    size = extent / real(bins)
    grid = real(call.ratio) if call.ratio else np.ceil(size) if size > 0 else real(0)
    middle = ((call.width - 1) / 2 - centre[0]) * along[0] + ((call.height - 1) / 2 - centre[1]) * along[1]
    reach = (call.width + 1) / 2 * abs(along[0]) + (call.height + 1) / 2 * abs(along[1])
    return (-extent / real(2), size, grid), real(middle - reach), int(2 * reach) + 1


@step
def _frame(rois: Array, roi: int, clockwise: bool, call: Pooling) -> tuple[Any, ...]:
    """Return whether an RoI is finite, its centre, cosine and sine, and its sides: down, then across."""
    real = rois.dtype.type
    scale, shift = real(call.scale), real(0.5 if call.aligned else 0)
    centre = rois[6 * roi + 1] * scale - shift, rois[6 * roi + 2] * scale - shift
    w, h, angle = rois[6 * roi + 3] * scale, rois[6 * roi + 4] * scale, rois[6 * roi + 5]
    finite = 0 * centre[0] + 0 * centre[1] + 0 * w + 0 * h + 0 * angle == 0
    angle = (-angle if clockwise else angle) if finite else real(0)
    cos, sin = math.cos(angle), math.sin(angle)
    down, across = (
        _side(h, call.bins_y, centre, (sin, cos), rois, call),
        _side(w, call.bins_x, centre, (cos, -sin), rois, call),
    )
    return finite, centre, cos, sin, down, across


@step
def _samples(side: Any, number: int, rois: Array, call: Pooling) -> tuple[Any, Any, Any, int]:
    """Return the position of a bin's first sample that can touch the map, their spacing, weight and count."""
    real = rois.dtype.type
    start, size, grid = bin_axis(side[0], number, real(0), rois)
    first, count = samples_near_map((start - side[1], size, grid), side[2], call.ratio, rois)
    return start + (first + real(0.5)) * size / grid, size / grid, real(1) / grid, count


@step
def _add_tap(taps: Any, end: int, y: int, x: int, weight: Any, stride: int, call: Pooling) -> int:
    """Add to a pixel's weight, appending the pixel if it is new, and return the list's new end."""
    pixels, weights, places = taps
    pixel, key = (y * call.width + x) * stride, np.uint64(y * call.width + x)
    # `places` is never cleared: a stale place fails the comparison. Unsigned indices skip a test.
    new = np.uint64(end)
    pixels[new], weights[new] = pixel, 0
    place = min(np.uint64(places[key]), new)
    place = place if pixels[place] == pixel else new
    places[key] = place
    weights[place] += weight
    return end + (place == new)


@step
def _weigh_bin(taps: Any, stride: int, frame: Any, bin: int, rois: Array, call: Pooling) -> tuple[int, ...]:
    """List a bin's pixels and weights, and return them as `_averaging` takes them: one row of taps."""
    finite, (cx, cy), cos, sin, down, across = frame
    if not finite:
        return 0, -1, 0, 0
    real, summed = rois.dtype.type, taps[1].dtype.type
    top, row_spacing, row_weight, rows = _samples(down, bin // call.bins_x, rois, call)
    left, spacing, weight, columns = _samples(across, bin % call.bins_x, rois, call)
    weight, end, zero = summed(row_weight * weight), 0, real(0)
    for row in range(rows):
        v = top + real(row) * row_spacing
        for column in range(columns):
            u = left + real(column) * spacing
            y = sample_at((v * cos - u * sin + cy, zero, real(1)), zero, 0, call.height, rois)
            x = sample_at((v * sin + u * cos + cx, zero, real(1)), zero, 0, call.width, rois)
            if y[0] >= 0 and x[0] >= 0:
                lower, right = summed(y[2]) * weight, summed(x[2])
                upper = weight - lower
                end = _add_tap(taps, end, y[0], x[0], upper - upper * right, stride, call)
                end = _add_tap(taps, end, y[0], x[1], upper * right, stride, call)
                end = _add_tap(taps, end, y[1], x[0], lower - lower * right, stride, call)
                end = _add_tap(taps, end, y[1], x[1], lower * right, stride, call)
    taps[0][end], taps[1][end] = 0, 1
    return end, end + 1, 0, end


@kernel
def _pool(
    queue: Array, pooled: Array, layout: Any, rows: Array, rois: Array, clockwise: bool, fields: Any
) -> None:
    call = Pooling(*fields)
    channels, bins, area = call.channels, call.bins_y * call.bins_x, call.height * call.width
    stride = -(-channels // LANES) * LANES
    tile, taps = scratch(rows, LANES * stride), (indices(area + 1), scratch(rows, area + 1), indices(area))
    roi = take(queue)
    while 6 * roi < len(rois):
        frame, origin = _frame(rois, roi, clockwise, call), int(rois[6 * roi]) * area * channels
        for first in range(0, bins, LANES):
            last = min(first + LANES, bins)
            for bin in range(first, last):
                spans = _weigh_bin(taps, channels, frame, bin, rois, call)
                accumulate_bin(tile, (bin - first) * stride, rows, origin, channels, taps, spans)
            write_rows(tile, stride, pooled, layout, roi, (first, last), (0, channels))
        roi = take(queue)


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
    clockwise: bool,
    fields: Any,
) -> None:
    call = Pooling(*fields)
    bins, blocks, area = call.bins_y * call.bins_x, -(-call.channels // block), call.height * call.width
    tile, taps = scratch(sums, LANES * block), (indices(area + 1), scratch(sums, area + 1), indices(area))
    task = take(queue)
    while task < call.images * blocks:
        image, channel = task // blocks, task % blocks * block
        channels = channel, min(channel + block, call.channels)
        clear(sums)
        clear(tile)
        for roi in order:
            if int(rois[6 * roi]) != image:
                continue
            frame = _frame(rois, roi, clockwise, call)
            for first in range(0, bins, LANES):
                last = min(first + LANES, bins)
                read_rows(tile, block, upstream, upstream_layout, roi, (first, last), channels)
                for bin in range(first, last):
                    spans = _weigh_bin(taps, block, frame, bin, rois, call)
                    spread_bin(sums, tile, (bin - first) * block, channels[1] - channel, taps, spans)
        write_rows(sums, block, gradient, layout, image, (0, area), channels)
        task = take(queue)
