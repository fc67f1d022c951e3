"""RoIAlign. Its average is DeformRoIPool's with no offsets; its maximum is here."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from mmops.backends.cpu import _averaging, _memory, _pooling, _staging, backend
from mmops.backends.cpu._bins import Pooling, X, Y, bin_axis, roi_axis, sample_at, samples_near_map
from mmops.backends.cpu._jit import kernel, step
from mmops.backends.cpu._memory import Array, flat
from mmops.backends.cpu._scratch import clear, scratch
from mmops.backends.cpu._simd import LANES, fma, is_nan, load, load_first, splat, store, where
from mmops.backends.cpu._staging import read_rows, write_rows
from mmops.backends.cpu._threads import take


@backend.kernel("roi_align", dtypes=_memory.ALL_DTYPES, memory_format=_pooling.FORMATS)
def roi_align(
    input: Tensor,
    rois: Tensor,
    output_size: Sequence[int],
    scale: float,
    ratio: int,
    mode: str,
    aligned: bool,
) -> Tensor:
    call = _pooling.describe(input, output_size, scale, ratio, aligned)
    if mode == "avg":
        return _averaging.forward(input, rois, None, call)
    rows = _staging.pixel_rows(input, flat(rois), scale)
    return _pooling.pool(_pool_max, input, len(rois), output_size, rows, flat(rois), call)


@roi_align.backward(deterministic=True)
def roi_align_backward(
    grad_output: Tensor,
    input: Tensor,
    rois: Tensor,
    output_size: Sequence[int],
    scale: float,
    ratio: int,
    mode: str,
    aligned: bool,
) -> Tensor:
    call = _pooling.describe(input, output_size, scale, ratio, aligned)
    if mode == "avg":
        return _averaging.input_gradient(grad_output, input, rois, None, call)
    rows = _staging.pixel_rows(input, flat(rois), scale)
    return _pooling.spread(_spread_max, grad_output, input, rows, flat(rois), call)


@step
def _samples_of(rois: Array, roi: int, bin: int, call: Pooling) -> tuple[Any, Any]:
    """Return the axis, first sample and count along y and along x. The counts of a NaN bin are -1."""
    zero = rois.dtype.type(0)
    axis_y = bin_axis(roi_axis(rois, roi, Y, call)[0], bin // call.bins_x, zero, rois)
    axis_x = bin_axis(roi_axis(rois, roi, X, call)[0], bin % call.bins_x, zero, rois)
    if not (math.isfinite(axis_y[0]) and math.isfinite(axis_x[0])):
        return (axis_y, zero, -1), (axis_x, zero, -1)
    first_y, count_y = samples_near_map(axis_y, call.height, call.ratio, rois)
    first_x, count_x = samples_near_map(axis_x, call.width, call.ratio, rois)
    return (axis_y, first_y, count_y), (axis_x, first_x, count_x)


@step
def _corners(y: Any, x: Any, width: int, like: Array) -> tuple[Any, Any]:
    """Return the four pixels of a sample and their weights."""
    real = like.dtype.type
    down, right = real(y[2]), real(x[2])
    up, left = real(1) - down, real(1) - right
    pixels = y[0] * width + x[0], y[0] * width + x[1], y[1] * width + x[0], y[1] * width + x[1]
    return pixels, (up * left, up * right, down * left, down * right)


@step
def _find_largest(
    best: Array,
    at: int,
    winner: Array,
    rows: Array,
    rois: Array,
    roi: int,
    samples: Any,
    channels: Any,
    call: Pooling,
) -> None:
    """Put each channel's largest sample in `best` from `at` on, and its number in `winner`. NaN is largest."""
    (axis_y, first_y, count_y), (axis_x, first_x, count_x) = samples
    count = channels[1] - channels[0]
    origin = int(rois[5 * roi]) * call.height * call.width * call.channels + channels[0]
    for channel in range(0, count, LANES):
        store(
            best,
            at + channel,
            splat(best, math.nan if count_y < 0 else -math.inf if count_y * count_x else 0.0),
        )
        store(winner, channel, splat(best, 0))
    for row in range(count_y):
        y = sample_at(axis_y, first_y, row, call.height, rois)
        for column in range(count_x):
            x = sample_at(axis_x, first_x, column, call.width, rois)
            pixels, weights = _corners(y, x, call.width, best)
            for channel in range(0, count, LANES):
                value, largest = splat(best, 0), load(best, at + channel)
                if y[0] >= 0 and x[0] >= 0:
                    for corner in range(4):
                        pixel = origin + pixels[corner] * call.channels + channel
                        value = value + load_first(rows, pixel, count - channel) * weights[corner]
                wins = (value > largest) | (is_nan(value) & (largest == largest))
                store(best, at + channel, where(wins, value, largest))
                store(winner, channel, where(wins, row * count_x + column, load(winner, channel)))


@kernel
def _pool_max(queue: Array, pooled: Array, layout: Any, rows: Array, rois: Array, fields: Any) -> None:
    call = Pooling(*fields)
    channels, bins, stride = (0, call.channels), call.bins_y * call.bins_x, -(-call.channels // LANES) * LANES
    tile, winner = scratch(rows, LANES * stride), scratch(rows, stride)
    roi = take(queue)
    while 5 * roi < len(rois):
        for first in range(0, bins, LANES):
            last = min(first + LANES, bins)
            for bin in range(first, last):
                samples = _samples_of(rois, roi, bin, call)
                _find_largest(tile, (bin - first) * stride, winner, rows, rois, roi, samples, channels, call)
            write_rows(tile, stride, pooled, layout, roi, (first, last), channels)
        roi = take(queue)


@step
def _spread_to_winners(
    sums: Array,
    block: int,
    tile: Array,
    at: int,
    winner: Array,
    rois: Array,
    samples: Any,
    count: int,
    call: Pooling,
) -> None:
    (axis_y, first_y, count_y), (axis_x, first_x, count_x) = samples
    for row in range(count_y):
        y = sample_at(axis_y, first_y, row, call.height, rois)
        for column in range(count_x if y[0] >= 0 else 0):
            x = sample_at(axis_x, first_x, column, call.width, rois)
            pixels, weights = _corners(y, x, call.width, sums)
            for channel in range(0, count if x[0] >= 0 else 0, LANES):
                won = where(load(winner, channel) == row * count_x + column, load(tile, at + channel), 0)
                for corner in range(4):
                    pixel = pixels[corner] * block + channel
                    store(sums, pixel, fma(won, weights[corner], load(sums, pixel)))


@kernel
def _spread_max(
    queue: Array,
    sums: Array,
    block: int,
    gradient: Array,
    layout: Any,
    upstream: Array,
    upstream_layout: Any,
    rows: Array,
    rois: Array,
    fields: Any,
) -> None:
    call = Pooling(*fields)
    bins, blocks = call.bins_y * call.bins_x, -(-call.channels // block)
    tile, best, winner = scratch(sums, LANES * block), scratch(sums, block), scratch(sums, block)
    task = take(queue)
    while task < call.images * blocks:
        image, channel = task // blocks, task % blocks * block
        channels = channel, min(channel + block, call.channels)
        clear(sums)
        clear(tile)
        for roi in range(len(rois) // 5):
            for first in range(0, bins if int(rois[5 * roi]) == image else 0, LANES):
                last = min(first + LANES, bins)
                read_rows(tile, block, upstream, upstream_layout, roi, (first, last), channels)
                for bin in range(first, last):
                    samples, at = _samples_of(rois, roi, bin, call), (bin - first) * block
                    _find_largest(best, 0, winner, rows, rois, roi, samples, channels, call)
                    _spread_to_winners(
                        sums, block, tile, at, winner, rois, samples, channels[1] - channel, call
                    )
        write_rows(sums, block, gradient, layout, image, (0, call.height * call.width), channels)
        task = take(queue)
