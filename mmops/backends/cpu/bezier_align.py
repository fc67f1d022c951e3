"""BezierAlign: the upright bins of RoIAlign, each at its own place between two curves."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._pooling import launch
from mmops.backends.cpu._pooling.bins import Axis, Bin, Pooling, X, Y
from mmops.backends.cpu._pooling.taps import Taps
from mmops.backends.cpu._pooling.templates import Image, Workspace, WorkspaceSize, averaging_kernels
from mmops.backends.cpu._pooling.upright_average import axis_taps, most_taps
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import step
from mmops.backends.cpu._runtime.memory import Array, flat
from mmops.backends.cpu._simd import Real


@backend.kernel("bezier_align", dtypes=memory.WIDE_DTYPES, memory_format=launch.FORMATS)
def bezier_align(
    input: Tensor, beziers: Tensor, output_size: Sequence[int], scale: float, ratio: int, aligned: bool
) -> Tensor:
    call = launch.describe(input, output_size, scale, ratio, aligned)
    boxes = _enclosing(beziers, call)
    return launch.forward(_forward, input, boxes, boxes[:0], flat(beziers), call)


@bezier_align.backward(deterministic=True, stand_ins=True)
def bezier_align_backward(
    grad_output: Tensor,
    input: Tensor,
    beziers: Tensor,
    output_size: Sequence[int],
    scale: float,
    ratio: int,
    aligned: bool,
) -> Tensor:
    call = launch.describe(input, output_size, scale, ratio, aligned)
    return launch.backward(_backward, grad_output, input, _enclosing(beziers, call), flat(beziers), call)


def _enclosing(beziers: Tensor, call: Pooling) -> Array:
    """A bin's centre lies among the control points, and the bin reaches half its size further."""
    rows = flat(beziers).reshape(-1, 17).astype(np.float64)
    points = rows[:, 1:].reshape(-1, 8, 2)
    low, high = points.min(1), points.max(1)
    with np.errstate(all="ignore"):
        reach = (high - low) / [2 * call.bins_x, 2 * call.bins_y]
        return np.concatenate([rows[:, :1], low - reach, high + reach], axis=1).ravel()


class _Curves(NamedTuple):
    """A region along x or y: both curves' control points from left to right, and each bin's size."""

    top: tuple[Real, Real, Real, Real]
    bottom: tuple[Real, Real, Real, Real]
    size: Real
    samples: Real


class _Geometry(NamedTuple):
    beziers: Array
    y: _Curves
    x: _Curves


@step
def _workspace_size(call: Pooling) -> WorkspaceSize:
    return WorkspaceSize(2 * most_taps(call), 1)


@step
def _curves_along(beziers: Array, roi: int, xy: int, bins: int, call: Pooling) -> _Curves:
    real, at = beziers.dtype.type, 17 * roi + 1 + xy
    scale = real(call.scale)
    top = beziers[at] * scale, beziers[at + 2] * scale, beziers[at + 4] * scale, beziers[at + 6] * scale
    at += 8
    bottom = beziers[at + 6] * scale, beziers[at + 4] * scale, beziers[at + 2] * scale, beziers[at] * scale
    size = max(abs(top[0] - top[3]), abs(bottom[0] - bottom[3]), real(0 if call.aligned else 1)) / real(bins)
    return _Curves(top, bottom, size, real(call.ratio) if call.ratio else max(np.ceil(size), real(1)))


@step
def _locate_roi(beziers: Array, roi: int, call: Pooling) -> _Geometry:
    y, x = (
        _curves_along(beziers, roi, Y, call.bins_y, call),
        _curves_along(beziers, roi, X, call.bins_x, call),
    )
    return _Geometry(beziers, y, x)


@step
def _bin_axis(curves: _Curves, bin: Bin, beziers: Array, call: Pooling) -> Axis:
    real, (top, bottom, size, samples) = beziers.dtype.type, curves
    t, down = real(bin.column) / real(call.bins_x), real(bin.row) / real(call.bins_y)
    s = real(1) - t
    a, b, c, d = s * s * s, real(3) * t * s * s, real(3) * t * t * s, t * t * t
    upper = a * top[0] + b * top[1] + c * top[2] + d * top[3]
    lower = a * bottom[0] + b * bottom[1] + c * bottom[2] + d * bottom[3]
    centre = lower * down + upper * (real(1) - down) - real(0.5 if call.aligned else 0)
    return Axis(centre - real(0.5) * size, size, samples)


@step
def _taps_of(
    work: Workspace, slopes: None, image: Image, geometry: _Geometry, bin: Bin, call: Pooling
) -> Taps:
    beziers, at = geometry.beziers, most_taps(call)
    y, x = _bin_axis(geometry.y, bin, beziers, call), _bin_axis(geometry.x, bin, beziers, call)
    rows = axis_taps(work, slopes, 0, y, call.height, image.row_stride, call.ratio, beziers)
    columns = axis_taps(work, slopes, at, x, call.width, image.pixel_stride, call.ratio, beziers)
    return Taps(work.integers, work.floats, 0, -1 if columns < 0 else rows, at, at + columns)


_forward, _backward = averaging_kernels(_workspace_size, _locate_roi, _taps_of)
