"""RoIPool: the maximum over the whole pixels of each bin."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._pooling import launch
from mmops.backends.cpu._pooling.bins import Bin, Pooling, X, Y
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
from mmops.backends.cpu._simd import LANES, is_nan, load, load_first, splat, store, where
from mmops.backends.cpu._simd.blocks import store_block


@backend.kernel("roi_pool", dtypes=memory.ALL_DTYPES, memory_format=launch.FORMATS)
def roi_pool(input: Tensor, rois: Tensor, output_size: Sequence[int], scale: float) -> Tensor:
    boxes, call = flat(rois), launch.describe(input, output_size, scale)
    return launch.forward(_forward, input, boxes, boxes[:0], boxes, call)


@roi_pool.backward(deterministic=True)
def roi_pool_backward(
    grad_output: Tensor, input: Tensor, rois: Tensor, output_size: Sequence[int], scale: float
) -> Tensor:
    boxes, call = flat(rois), launch.describe(input, output_size, scale)
    return launch.backward(_backward, grad_output, input, boxes, boxes, call, reads_input=True)


class _Geometry(NamedTuple):
    rois: Array
    roi: int


class _Pixels(NamedTuple):
    """A bin's range of pixels along one axis."""

    first: int
    end: int
    is_finite: bool  # Of the RoI.


@step
def _locate_roi(rois: Array, roi: int, call: Pooling) -> _Geometry:
    return _Geometry(rois, roi)


@step
def _pixels_along(geometry: _Geometry, xy: int, number: int, bins: int, length: int, scale: float) -> _Pixels:
    rois, roi = geometry
    real = rois.dtype.type
    start = rois[5 * roi + 1 + xy] * real(scale)
    extent = (rois[5 * roi + 3 + xy] + real(1)) * real(scale) - start
    if not 0 < extent < math.inf:
        return _Pixels(0, 0, math.isfinite(extent))
    size = extent / real(bins)
    first, end = np.floor(real(number) * size + start), np.ceil(real(number + 1) * size + start)
    return _Pixels(int(min(max(first, 0), length)), int(min(max(end, 0), length)), True)


@step
def _pixels_of(geometry: _Geometry, bin: Bin, call: Pooling) -> tuple[_Pixels, _Pixels]:
    rows = _pixels_along(geometry, Y, bin.row, call.bins_y, call.height, call.scale)
    return rows, _pixels_along(geometry, X, bin.column, call.bins_x, call.width, call.scale)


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
    (top, bottom, finite_y), (left, right, finite_x) = _pixels_of(geometry, bin, call)
    data, origin, row_stride, pixel_stride = image
    has_pixels = top < bottom and left < right
    start = splat(tile, -math.inf if has_pixels else 0.0 if finite_y and finite_x else math.nan)
    in_blocks = channels - channels % (4 * LANES)
    for channel in range(0, in_blocks, 4 * LANES):
        m0 = m1 = m2 = m3 = start
        for y in range(top, bottom):
            for x in range(left, right):
                pixel = origin + y * row_stride + x * pixel_stride + channel
                m0, m1 = larger(load(data, pixel), m0), larger(load(data, pixel + 16), m1)
                m2, m3 = larger(load(data, pixel + 32), m2), larger(load(data, pixel + 48), m3)
        store_block(tile, at + channel, (m0, m1, m2, m3))
    for channel in range(in_blocks, channels, LANES):
        m0 = start
        for y in range(top, bottom):
            for x in range(left, right):
                pixel = origin + y * row_stride + x * pixel_stride + channel
                m0 = larger(load_first(data, pixel, channels - channel), m0)
        store(tile, at + channel, m0)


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
    """The first pixel that equals the maximum takes the gradient, and leaves 0 for the others."""
    _pool_bin(work.floats, 0, image, channels, work, geometry, bin, call)
    (top, bottom, _), (left, right, _) = _pixels_of(geometry, bin, call)
    for channel in range(0, channels, LANES):
        gradient, maxima = load(tile, at + channel), load(work.floats, channel)
        for y in range(top, bottom):
            for x in range(left, right):
                source = image.origin + y * image.row_stride + x * image.pixel_stride + channel
                target = y * sums.row_stride + x * sums.pixel_stride + channel
                values = load_first(image.data, source, channels - channel)
                is_max = (values == maxima) | is_nan(values)
                store(sums.data, target, load(sums.data, target) + where(is_max, gradient, 0))
                gradient = where(is_max, 0, gradient)


_forward = forward_kernel(workspace_for_maxima, _locate_roi, _pool_bin)
_backward = backward_kernel(workspace_for_maxima, _locate_roi, _scatter_bin)
