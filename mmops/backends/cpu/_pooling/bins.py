"""Where the bins of an RoI and their bilinear samples lie.

All of it is computed in the RoIs' dtype and in the reference's order, since a rounding decides how many
samples a bin has, and whether one is on the map. An axis is `(start, size, grid)`: sample i of a bin lies
at `start + (i + 0.5) * size / grid`.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from mmops.backends.cpu._runtime.jit import step
from mmops.backends.cpu._runtime.memory import Array

X, Y = 0, 1
Axis = tuple[Any, Any, Any]


class Pooling(NamedTuple):
    """The sizes and options of a call. Kernels get it as a plain tuple, which Numba types far quicker."""

    images: int
    channels: int
    height: int
    width: int
    bins_y: int
    bins_x: int
    scale: float
    ratio: int
    aligned: bool
    gamma: float


@step
def roi_axis(rois: Array, roi: int, plane: int, call: Pooling) -> tuple[Axis, Any]:
    """Return the axis of the RoI's first bin, and how far an offset of 1 moves a bin along it."""
    real = rois.dtype.type
    shift = real(0.5 if call.aligned else 0)
    start = rois[5 * roi + 1 + plane] * real(call.scale) - shift
    extent = rois[5 * roi + 3 + plane] * real(call.scale) - shift - start
    if not call.aligned and -math.inf < extent < 1:
        extent = real(1)
    size = extent / real(call.bins_y if plane == Y else call.bins_x)
    grid = real(call.ratio) if call.ratio else np.ceil(size) if size > 0 else real(0)
    return (start, size, grid), real(call.gamma) * extent


@step
def bin_axis(axis: Axis, number: int, shift: Any, rois: Array) -> Axis:
    """Return the axis of bin `number`, moved by `shift`. What is not finite shows in its start."""
    start, size, grid = axis
    return start + shift + rois.dtype.type(number) * size, size, grid


@step
def samples_near_map(axis: Axis, length: int, ratio: int, rois: Array) -> tuple[Any, int]:
    """Return the first and the count of the samples on the map or just off it. The others are all 0."""
    real = rois.dtype.type
    start, size, grid = axis
    if ratio or grid <= 8:
        return real(0), int(grid)
    spacing = size / grid
    first = min(max(np.floor((real(-1) - start) / spacing) - real(2), real(0)), grid)
    last = min(np.ceil((real(length) - start) / spacing) + real(2), grid)
    # Adaptive samples are over half a pixel apart. The cap matters where rounding hides that.
    return first, int(min(max(last - first, real(0)), real(2 * length + 10)))


@step
def sample_at(axis: Axis, first: Any, number: int, length: int, rois: Array) -> tuple[int, int, Any, Any]:
    """Return a sample's two pixels (-1 off the map), the weight of the second, and its position."""
    real = rois.dtype.type
    start, size, grid = axis
    position = start + (first + real(number) + real(0.5)) * size / grid
    if not -1 <= position <= length:
        return -1, -1, real(0), position
    clamped = min(max(position, real(0)), real(length - 1))
    low = min(int(clamped), length - 1)
    return low, min(low + 1, length - 1), clamped - real(low), position


@step
def max_taps(call: Pooling) -> int:
    """Return how many pixels one bin can weigh along an axis."""
    return max(2 * call.ratio, call.height + 2, call.width + 2)


@step
def axis_weights(
    pixels: Array,
    weights: Array,
    slopes: Any,
    at: int,
    axis: Axis,
    length: int,
    stride: int,
    ratio: int,
    rois: Array,
) -> int:
    """Average a bin's samples along one axis into weights of pixels, and return how many those are.

    Bilinear weights are separable, and neighbouring samples share pixels, so each pixel is read once.
    From `at` on, `pixels` gets their indices times `stride`, and `slopes`, unless None, the derivatives of
    the weights by the bin's position. It is -1 if that position is not finite.
    """
    if not math.isfinite(axis[0]):
        return -1
    real = weights.dtype.type
    first, count = samples_near_map(axis, length, ratio, rois)
    share, zero = real(1) / real(axis[2]), real(0)
    last, end = -2, at
    low_weight = high_weight = low_slope = high_slope = zero
    for number in range(count):
        low, high, fraction, position = sample_at(axis, first, number, length, rois)
        if low < 0:
            continue
        advance = low - last if last <= low <= last + 1 else 2
        last, end = low, end + advance
        low_weight = (low_weight if advance == 0 else high_weight if advance == 1 else zero) + (
            real(1) - real(fraction)
        )
        high_weight = (high_weight if advance == 0 else zero) + real(fraction)
        pixels[end - 2], pixels[end - 1] = low * stride, high * stride
        weights[end - 2], weights[end - 1] = low_weight * share, high_weight * share
        if slopes is not None:
            slope = share if position >= 0 and high > low else zero
            low_slope = (low_slope if advance == 0 else high_slope if advance == 1 else zero) - slope
            high_slope = (high_slope if advance == 0 else zero) + slope
            slopes[end - 2], slopes[end - 1] = low_slope, high_slope
    return end - at
