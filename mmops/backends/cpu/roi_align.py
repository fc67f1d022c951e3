"""RoIAlign. Its average is DeformRoIPool's with no offsets; its maximum is here."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from mmops.backends.cpu import _averaging, _binwise, _memory, _pooling, backend
from mmops.backends.cpu._bins import Pooling, X, Y, bin_axis, roi_axis, sample_at, samples_near_map
from mmops.backends.cpu._jit import step
from mmops.backends.cpu._memory import Array
from mmops.backends.cpu._simd import LANES, fma, is_nan, load, load_first, splat, store, where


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
    return _pooling.pool_binwise(_pool_max, input, rois, call)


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
    return _pooling.spread_binwise(_spread_max, grad_output, input, rois, call)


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
def _interpolate(rows: Array, at: int, count: int, y: Any, x: Any, call: Pooling, like: Array) -> Any:
    """Return one sample of up to 16 channels. `at` is their place in the image's first pixel."""
    value = splat(like, 0)
    if y[0] >= 0 and x[0] >= 0:
        pixels, weights = _corners(y, x, call.width, like)
        for corner in range(4):
            value = value + load_first(rows, at + pixels[corner] * call.channels, count) * weights[corner]
    return value


@step
def _pool_bin(
    tile: Array, at: int, rows: Array, rois: Array, roi: int, bin: int, channels: Any, call: Pooling
) -> None:
    (axis_y, first_y, count_y), (axis_x, first_x, count_x) = _samples_of(rois, roi, bin, call)
    count, origin = (
        channels[1] - channels[0],
        int(rois[5 * roi]) * call.height * call.width * call.channels + channels[0],
    )
    for channel in range(0, count, LANES):
        store(
            tile,
            at + channel,
            splat(tile, math.nan if count_y < 0 else -math.inf if count_y * count_x else 0.0),
        )
    for row in range(count_y):
        y = sample_at(axis_y, first_y, row, call.height, rois)
        for column in range(count_x):
            x = sample_at(axis_x, first_x, column, call.width, rois)
            for channel in range(0, count, LANES):
                value = _interpolate(rows, origin + channel, count - channel, y, x, call, tile)
                largest = load(tile, at + channel)
                store(tile, at + channel, where((value > largest) | is_nan(value), value, largest))


@step
def _spread_bin(
    sums: Array,
    tile: Array,
    at: int,
    largest: Array,
    rows: Array,
    rois: Array,
    roi: int,
    bin: int,
    channels: Any,
    call: Pooling,
) -> None:
    """The first sample that equals the largest takes the gradient, and leaves 0 for the others."""
    _pool_bin(largest, 0, rows, rois, roi, bin, channels, call)
    (axis_y, first_y, count_y), (axis_x, first_x, count_x) = _samples_of(rois, roi, bin, call)
    count, origin = (
        channels[1] - channels[0],
        int(rois[5 * roi]) * call.height * call.width * call.channels + channels[0],
    )
    for row in range(count_y):
        y = sample_at(axis_y, first_y, row, call.height, rois)
        for column in range(count_x):
            x = sample_at(axis_x, first_x, column, call.width, rois)
            pixels, weights = _corners(y, x, call.width, sums)
            for channel in range(0, count, LANES):
                value = _interpolate(rows, origin + channel, count - channel, y, x, call, tile)
                claims, unclaimed = (
                    (value == load(largest, channel)) | is_nan(value),
                    load(tile, at + channel),
                )
                store(tile, at + channel, where(claims, 0, unclaimed))
                for corner in range(4 if y[0] >= 0 and x[0] >= 0 else 0):
                    to = pixels[corner] * len(largest) + channel
                    store(sums, to, fma(where(claims, unclaimed, 0), weights[corner], load(sums, to)))


_pool_max = _binwise.pooling_kernel(_pool_bin)
_spread_max = _binwise.spreading_kernel(_spread_bin)
