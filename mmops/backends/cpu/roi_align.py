"""RoIAlign. Its average is DeformRoIPool's with no offsets; its maximum is here."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._pooling import launch, upright_average, upright_forward
from mmops.backends.cpu._pooling.bins import (
    Axis,
    Bin,
    Neighbours,
    Pooling,
    X,
    Y,
    bin_axis,
    neighbours_of,
    roi_axis,
    samples_near_map,
)
from mmops.backends.cpu._pooling.templates import (
    Image,
    Workspace,
    backward_kernel,
    forward_kernel,
    larger,
    workspace_for_maxima,
)
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import step
from mmops.backends.cpu._runtime.memory import Array, flat
from mmops.backends.cpu._simd import LANES, Real, Vector, fma, is_nan, load, load_first, splat, store, where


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
        return upright_forward.forward(input, rois, None, call)
    boxes = flat(rois)
    return launch.forward(_max_forward, input, boxes, boxes[:0], boxes, call)


@roi_align.backward(deterministic=True, stand_ins=True)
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
        return upright_average.input_gradient(grad_output, input, rois, None, call)
    return launch.backward(_max_backward, grad_output, input, flat(rois), flat(rois), call, reads_input=True)


class _Geometry(NamedTuple):
    rois: Array
    y: Axis  # Of the first bin.
    x: Axis


class _Samples(NamedTuple):
    """Those of a bin's samples along an axis that may lie on the map. `total` is -1 for a bin that is NaN."""

    axis: Axis
    first: Real
    total: int


@step
def _locate_roi(rois: Array, roi: int, call: Pooling) -> _Geometry:
    (y, _), (x, _) = roi_axis(rois, roi, Y, call), roi_axis(rois, roi, X, call)
    return _Geometry(rois, y, x)


@step
def _samples_of(geometry: _Geometry, bin: Bin, call: Pooling) -> tuple[_Samples, _Samples]:
    rois = geometry.rois
    zero = rois.dtype.type(0)
    y, x = bin_axis(geometry.y, bin.row, zero, rois), bin_axis(geometry.x, bin.column, zero, rois)
    if not (math.isfinite(y.start) and math.isfinite(x.start)):
        return _Samples(y, zero, -1), _Samples(x, zero, -1)
    first_y, total_y = samples_near_map(y, call.height, call.ratio, rois)
    first_x, total_x = samples_near_map(x, call.width, call.ratio, rois)
    return _Samples(y, first_y, total_y), _Samples(x, first_x, total_x)


@step
def _corners(
    y: Neighbours, x: Neighbours, image: Image, like: Array
) -> tuple[tuple[int, ...], tuple[Real, ...]]:
    """Return where the four pixels of a sample are, and their weights in the dtype of `like`."""
    real = like.dtype.type
    down, right = real(y.fraction), real(x.fraction)
    up, left = real(1) - down, real(1) - right
    upper, lower = image.origin + y.low * image.row_stride, image.origin + y.high * image.row_stride
    before, after = x.low * image.pixel_stride, x.high * image.pixel_stride
    pixels = upper + before, upper + after, lower + before, lower + after
    return pixels, (up * left, up * right, down * left, down * right)


@step
def _interpolate(
    image: Image, channel: int, channels: int, y: Neighbours, x: Neighbours, like: Array
) -> Vector:
    """Return one sample of up to 16 channels."""
    value = splat(like, 0)
    if y.low >= 0 and x.low >= 0:
        pixels, weights = _corners(y, x, image, like)
        for corner in range(4):
            value += load_first(image.data, pixels[corner] + channel, channels - channel) * weights[corner]
    return value


@step
def _pool_bin(
    tile: Array,
    at: int,
    image: Image,
    channels: int,
    work: Workspace,
    geometry: _Geometry,
    bin: Bin,
    call: Pooling,
) -> None:
    rows, columns = _samples_of(geometry, bin, call)
    start = splat(tile, math.nan if rows.total < 0 else -math.inf if rows.total * columns.total else 0.0)
    for channel in range(0, channels, LANES):
        store(tile, at + channel, start)
    for row in range(rows.total):
        y = neighbours_of(rows.axis, rows.first, row, call.height, geometry.rois)
        for column in range(columns.total):
            x = neighbours_of(columns.axis, columns.first, column, call.width, geometry.rois)
            for channel in range(0, channels, LANES):
                value = _interpolate(image, channel, channels, y, x, tile)
                store(tile, at + channel, larger(value, load(tile, at + channel)))


@step
def _scatter_bin(
    tile: Array,
    at: int,
    sums: Image,
    image: Image,
    channels: int,
    work: Workspace,
    geometry: _Geometry,
    bin: Bin,
    call: Pooling,
) -> None:
    """The first sample that equals the maximum takes the gradient, and leaves 0 for the others."""
    maxima, totals = work.floats, sums.data
    _pool_bin(maxima, 0, image, channels, work, geometry, bin, call)
    rows, columns = _samples_of(geometry, bin, call)
    for row in range(rows.total):
        y = neighbours_of(rows.axis, rows.first, row, call.height, geometry.rois)
        for column in range(columns.total):
            x = neighbours_of(columns.axis, columns.first, column, call.width, geometry.rois)
            pixels, weights = _corners(y, x, sums, tile)
            for channel in range(0, channels, LANES):
                value, gradient = _interpolate(image, channel, channels, y, x, tile), load(tile, at + channel)
                is_max = (value == load(maxima, channel)) | is_nan(value)
                store(tile, at + channel, where(is_max, 0, gradient))
                for corner in range(4 if y.low >= 0 and x.low >= 0 else 0):
                    target = pixels[corner] + channel
                    store(
                        totals, target, fma(where(is_max, gradient, 0), weights[corner], load(totals, target))
                    )


_max_forward = forward_kernel(workspace_for_maxima, _locate_roi, _pool_bin)
_max_backward = backward_kernel(workspace_for_maxima, _locate_roi, _scatter_bin)
