"""RoIAlign of rotated regions.

Its weights are not separable, so a bin's samples are merged into one list of taps, and each pixel is read
once. Within an RoI, `u` runs along its width and `v` along its height, from its centre.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._pooling import launch
from mmops.backends.cpu._pooling.bins import Axis, Bin, Pooling, bin_axis, neighbours_of, samples_near_map
from mmops.backends.cpu._pooling.taps import Taps
from mmops.backends.cpu._pooling.templates import Image, Workspace, WorkspaceSize, averaging_kernels
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import step
from mmops.backends.cpu._runtime.memory import Array, flat
from mmops.backends.cpu._simd import Real


@backend.kernel("roi_align_rotated", dtypes=memory.ALL_DTYPES, memory_format=launch.FORMATS)
def roi_align_rotated(
    input: Tensor,
    rois: Tensor,
    output_size: Sequence[int],
    scale: float,
    ratio: int,
    aligned: bool,
    clockwise: bool,
) -> Tensor:
    call, boxes = launch.describe(input, output_size, scale, ratio, aligned), _enclosing(rois)
    return launch.forward(_forward, input, boxes, boxes[:0], (flat(rois), clockwise), call)


@roi_align_rotated.backward(deterministic=True, stand_ins=True)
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
    call = launch.describe(input, output_size, scale, ratio, aligned)
    return launch.backward(_backward, grad_output, input, _enclosing(rois), (flat(rois), clockwise), call)


def _enclosing(rois: Tensor) -> Array:
    """Give each RoI an upright one that holds it at any angle."""
    wide = flat(rois).reshape(-1, 6).astype(np.float64)
    with np.errstate(all="ignore"):
        radius = np.hypot(wide[:, 3:4], wide[:, 4:5]) / 2
        return np.concatenate([wide[:, :1], wide[:, 1:3] - radius, wide[:, 1:3] + radius], axis=1).ravel()


class _Side(NamedTuple):
    """An RoI along `u` or `v`, and the stretch of that axis onto which the map projects."""

    first_bin: Axis
    map_start: Real
    map_length: int


class _Geometry(NamedTuple):
    rois: Array
    is_finite: bool
    cx: Real
    cy: Real
    cos: Real
    sin: Real
    v: _Side
    u: _Side


class _Samples(NamedTuple):
    """Those of a bin's samples along `u` or `v` that may lie on the map."""

    start: Real
    spacing: Real
    weight: Real
    total: int


@step
def _workspace_size(call: Pooling) -> WorkspaceSize:
    """A bin may tap every pixel. `lookup` says which tap a pixel has."""
    return WorkspaceSize(call.height * call.width + 1, call.height * call.width)


@step
def _side(
    extent: Real, bins: int, cx: Real, cy: Real, dx: Real, dy: Real, rois: Array, call: Pooling
) -> _Side:
    """`dx, dy` is the side's direction on the map."""
    real = rois.dtype.type
    extent = extent if call.aligned else max(extent, real(1))
    size = extent / real(bins)
    samples = real(call.ratio) if call.ratio else np.ceil(size) if size > 0 else real(0)
    middle = ((call.width - 1) / 2 - cx) * dx + ((call.height - 1) / 2 - cy) * dy
    radius = (call.width + 1) / 2 * abs(dx) + (call.height + 1) / 2 * abs(dy)
    return _Side(Axis(-extent / real(2), size, samples), real(middle - radius), int(2 * radius) + 1)


@step
def _locate_roi(regions: tuple[Array, bool], roi: int, call: Pooling) -> _Geometry:
    rois, clockwise = regions
    real = rois.dtype.type
    scale, shift = real(call.scale), real(0.5 if call.aligned else 0)
    cx, cy = rois[6 * roi + 1] * scale - shift, rois[6 * roi + 2] * scale - shift
    w, h, angle = rois[6 * roi + 3] * scale, rois[6 * roi + 4] * scale, rois[6 * roi + 5]
    is_finite = 0 * cx + 0 * cy + 0 * w + 0 * h + 0 * angle == 0
    angle = (-angle if clockwise else angle) if is_finite else real(0)
    cos, sin = math.cos(angle), math.sin(angle)
    v, u = (
        _side(h, call.bins_y, cx, cy, sin, cos, rois, call),
        _side(w, call.bins_x, cx, cy, cos, -sin, rois, call),
    )
    return _Geometry(rois, is_finite, cx, cy, cos, sin, v, u)


@step
def _samples_along(side: _Side, number: int, rois: Array, call: Pooling) -> _Samples:
    real = rois.dtype.type
    start, size, samples = bin_axis(side.first_bin, number, real(0), rois)
    first, total = samples_near_map(
        Axis(start - side.map_start, size, samples), side.map_length, call.ratio, rois
    )
    return _Samples(start + (first + real(0.5)) * size / samples, size / samples, real(1) / samples, total)


@step
def _add_tap(work: Workspace, end: int, y: int, x: int, weight: Real, image: Image, call: Pooling) -> int:
    """Add to the weight of a pixel's tap, appending one if it has none, and return the list's new end."""
    offsets, weights, tap_of_pixel = work
    offset, pixel = y * image.row_stride + x * image.pixel_stride, np.uint64(y * call.width + x)
    # `tap_of_pixel` is never cleared: a stale entry fails the comparison. Unsigned indices skip a test.
    new = np.uint64(end)
    offsets[new], weights[new] = offset, 0
    tap = min(np.uint64(tap_of_pixel[pixel]), new)
    tap = tap if offsets[tap] == offset else new
    tap_of_pixel[pixel] = tap
    weights[tap] += weight
    return end + (tap == new)


@step
def _taps_of(
    work: Workspace, slopes: None, image: Image, geometry: _Geometry, bin: Bin, call: Pooling
) -> Taps:
    """The list serves as the taps along x, beside one tap along y that changes nothing."""
    (rois, is_finite, cx, cy, cos, sin, side_v, side_u), (offsets, weights, _) = geometry, work
    if not is_finite:
        return Taps(offsets, weights, 0, -1, 0, 0)
    real, summed = rois.dtype.type, weights.dtype.type
    rows, columns = (
        _samples_along(side_v, bin.row, rois, call),
        _samples_along(side_u, bin.column, rois, call),
    )
    weight, end, zero = summed(rows.weight * columns.weight), 0, real(0)
    for row in range(rows.total):
        v = rows.start + real(row) * rows.spacing
        for column in range(columns.total):
            u = columns.start + real(column) * columns.spacing
            # A point is a bin of no size, with one sample.
            y = neighbours_of(Axis(v * cos - u * sin + cy, zero, real(1)), zero, 0, call.height, rois)
            x = neighbours_of(Axis(v * sin + u * cos + cx, zero, real(1)), zero, 0, call.width, rois)
            if y.low >= 0 and x.low >= 0:
                lower, right = summed(y.fraction) * weight, summed(x.fraction)
                upper = weight - lower
                end = _add_tap(work, end, y.low, x.low, upper - upper * right, image, call)
                end = _add_tap(work, end, y.low, x.high, upper * right, image, call)
                end = _add_tap(work, end, y.high, x.low, lower - lower * right, image, call)
                end = _add_tap(work, end, y.high, x.high, lower * right, image, call)
    offsets[end], weights[end] = 0, 1
    return Taps(offsets, weights, end, end + 1, 0, end)


_forward, _backward = averaging_kernels(_workspace_size, _locate_roi, _taps_of)
