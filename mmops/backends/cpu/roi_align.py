"""RoIAlign. Its average is DeformRoIPool's with no offsets; its maximum is here."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._pooling import averaging, binwise, launch
from mmops.backends.cpu._pooling.bins import Pooling, X, Y, bin_axis, roi_axis, sample_at, samples_near_map
from mmops.backends.cpu._pooling.binwise import larger, room_for_maxima
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import step
from mmops.backends.cpu._runtime.memory import Array, flat
from mmops.backends.cpu._simd.vectors import LANES, fma, is_nan, load, load_first, splat, store, where


@backend.kernel("roi_align", dtypes=memory.ALL_DTYPES, memory_format=launch.FORMATS)
def roi_align(
    input: Tensor,
    rois: Tensor,
    output_size: Sequence[int],
    scale: float,
    ratio: int,
    mode: str,
    aligned: bool,
) -> Tensor:
    call = launch.describe(input, output_size, scale, ratio, aligned)
    if mode == "avg":
        return averaging.forward(input, rois, None, call)
    boxes = flat(rois)
    return launch.pool(_pool_max, input, boxes, boxes[:0], boxes, call)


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
    call = launch.describe(input, output_size, scale, ratio, aligned)
    if mode == "avg":
        return averaging.input_gradient(grad_output, input, rois, None, call)
    return launch.spread(_spread_max, grad_output, input, flat(rois), flat(rois), call, reads=True)


@step
def _frame(rois: Array, roi: int, call: Pooling) -> tuple[Any, ...]:
    return rois, roi_axis(rois, roi, Y, call)[0], roi_axis(rois, roi, X, call)[0]


@step
def _samples_of(frame: Any, bin: Any, call: Pooling) -> tuple[Any, Any]:
    """Return the axis, first sample and count along y and along x. The counts of a NaN bin are -1."""
    rois, down, across = frame
    zero = rois.dtype.type(0)
    axis_y, axis_x = bin_axis(down, bin[0], zero, rois), bin_axis(across, bin[1], zero, rois)
    if not (math.isfinite(axis_y[0]) and math.isfinite(axis_x[0])):
        return (axis_y, zero, -1), (axis_x, zero, -1)
    first_y, count_y = samples_near_map(axis_y, call.height, call.ratio, rois)
    first_x, count_x = samples_near_map(axis_x, call.width, call.ratio, rois)
    return (axis_y, first_y, count_y), (axis_x, first_x, count_x)


@step
def _corners(y: Any, x: Any, maps: Any, like: Array) -> tuple[Any, Any]:
    """Return where in `maps` the four pixels of a sample are, and their weights."""
    real = like.dtype.type
    down, right = real(y[2]), real(x[2])
    up, left = real(1) - down, real(1) - right
    upper, lower, before, after = (
        maps[1] + y[0] * maps[2],
        maps[1] + y[1] * maps[2],
        x[0] * maps[3],
        x[1] * maps[3],
    )
    pixels = upper + before, upper + after, lower + before, lower + after
    return pixels, (up * left, up * right, down * left, down * right)


@step
def _interpolate(maps: Any, channel: int, count: int, y: Any, x: Any, like: Array) -> Any:
    """Return one sample of up to 16 channels."""
    value = splat(like, 0)
    if y[0] >= 0 and x[0] >= 0:
        pixels, weights = _corners(y, x, maps, like)
        for corner in range(4):
            value = value + load_first(maps[0], pixels[corner] + channel, count - channel) * weights[corner]
    return value


@step
def _pool_bin(
    tile: Array, at: int, maps: Any, count: int, taps: Any, frame: Any, bin: Any, call: Pooling
) -> None:
    (axis_y, first_y, count_y), (axis_x, first_x, count_x) = _samples_of(frame, bin, call)
    start = splat(tile, math.nan if count_y < 0 else -math.inf if count_y * count_x else 0.0)
    for channel in range(0, count, LANES):
        store(tile, at + channel, start)
    for row in range(count_y):
        y = sample_at(axis_y, first_y, row, call.height, frame[0])
        for column in range(count_x):
            x = sample_at(axis_x, first_x, column, call.width, frame[0])
            for channel in range(0, count, LANES):
                value = _interpolate(maps, channel, count, y, x, tile)
                store(tile, at + channel, larger(value, load(tile, at + channel)))


@step
def _spread_bin(
    tile: Array, at: int, sums: Any, maps: Any, count: int, taps: Any, frame: Any, bin: Any, call: Pooling
) -> None:
    """The first sample that equals the largest takes the gradient, and leaves 0 for the others."""
    largest, totals = taps[1], sums[0]
    _pool_bin(largest, 0, maps, count, taps, frame, bin, call)
    (axis_y, first_y, count_y), (axis_x, first_x, count_x) = _samples_of(frame, bin, call)
    for row in range(count_y):
        y = sample_at(axis_y, first_y, row, call.height, frame[0])
        for column in range(count_x):
            x = sample_at(axis_x, first_x, column, call.width, frame[0])
            pixels, weights = _corners(y, x, sums, tile)
            for channel in range(0, count, LANES):
                value, unclaimed = _interpolate(maps, channel, count, y, x, tile), load(tile, at + channel)
                claims = (value == load(largest, channel)) | is_nan(value)
                store(tile, at + channel, where(claims, 0, unclaimed))
                for corner in range(4 if y[0] >= 0 and x[0] >= 0 else 0):
                    to = pixels[corner] + channel
                    store(totals, to, fma(where(claims, unclaimed, 0), weights[corner], load(totals, to)))


_pool_max = binwise.pooling_kernel(room_for_maxima, _frame, _pool_bin)
_spread_max = binwise.spreading_kernel(room_for_maxima, _frame, _spread_bin)
