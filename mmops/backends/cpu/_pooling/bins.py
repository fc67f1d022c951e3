"""Where the bins of an RoI and their bilinear samples lie.

All of it is computed in the RoIs' dtype and in the reference's order, since a rounding decides how many
samples a bin has, and whether one is on the map. A step that takes `rois` but no RoI needs only that dtype.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from mmops.backends.cpu._runtime.jit import step
from mmops.backends.cpu._runtime.memory import Array
from mmops.backends.cpu._simd import Real

X, Y = 0, 1


class Pooling(NamedTuple):
    """The sizes and options of a call."""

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


class Bin(NamedTuple):
    row: int
    column: int


class Axis(NamedTuple):
    """A bin along x or y. Its sample `i` lies at `start + (i + 0.5) * size / samples`."""

    start: Real
    size: Real
    samples: Real


class Neighbours(NamedTuple):
    """The two pixels between which a sample lies along an axis. Off the map they are -1."""

    low: int
    high: int
    fraction: Real  # The weight of `high`.
    position: Real


@step
def next_bin(bin: Bin, call: Pooling) -> Bin:
    """Counting is far quicker than dividing."""
    return Bin(bin.row, bin.column + 1) if bin.column + 1 < call.bins_x else Bin(bin.row + 1, 0)


@step
def roi_axis(rois: Array, roi: int, xy: int, call: Pooling) -> tuple[Axis, Real]:
    """Return the axis `X` or `Y` of an upright RoI's first bin, and how far an offset of 1 moves a bin."""
    real = rois.dtype.type
    shift = real(0.5 if call.aligned else 0)
    start = rois[5 * roi + 1 + xy] * real(call.scale) - shift
    extent = rois[5 * roi + 3 + xy] * real(call.scale) - shift - start
    if not call.aligned and -math.inf < extent < 1:
        extent = real(1)
    size = extent / real(call.bins_y if xy == Y else call.bins_x)
    samples = real(call.ratio) if call.ratio else np.ceil(size) if size > 0 else real(0)
    return Axis(start, size, samples), real(call.gamma) * extent


@step
def bin_axis(first_bin: Axis, number: int, shift: Real, rois: Array) -> Axis:
    """Return the axis of bin `number`, moved by `shift`. What is not finite shows in its start."""
    start, size, samples = first_bin
    return Axis(start + shift + rois.dtype.type(number) * size, size, samples)


@step
def samples_near_map(axis: Axis, length: int, ratio: int, rois: Array) -> tuple[Real, int]:
    """Return the first and the count of the samples on the map or just off it. The others are all 0."""
    real = rois.dtype.type
    start, size, samples = axis
    if ratio or samples <= 8:
        return real(0), int(samples)
    spacing = size / samples
    first = min(max(np.floor((real(-1) - start) / spacing) - real(2), real(0)), samples)
    last = min(np.ceil((real(length) - start) / spacing) + real(2), samples)
    # Adaptive samples are over half a pixel apart. The cap matters where rounding hides that.
    return first, int(min(max(last - first, real(0)), real(2 * length + 10)))


@step
def neighbours_of(axis: Axis, first: Real, number: int, length: int, rois: Array) -> Neighbours:
    """Locate sample `first + number` on an axis of `length` pixels."""
    real = rois.dtype.type
    position = axis.start + (first + real(number) + real(0.5)) * axis.size / axis.samples
    if not -1 <= position <= length:
        return Neighbours(-1, -1, real(0), position)
    clamped = min(max(position, real(0)), real(length - 1))
    low = min(int(clamped), length - 1)
    return Neighbours(low, min(low + 1, length - 1), clamped - real(low), position)
