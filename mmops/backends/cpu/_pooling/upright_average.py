"""Average pooling of upright RoIs, with or without offsets: RoIAlign and DeformRoIPool.

Bilinear weights are separable, and neighbouring samples share pixels. So a bin's samples are merged into taps
along each axis, and each pixel is read once.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from torch import Tensor

from mmops.backends.cpu._pooling import launch
from mmops.backends.cpu._pooling.bins import (
    Axis,
    Bin,
    Pooling,
    X,
    Y,
    bin_axis,
    neighbours_of,
    next_bin,
    roi_axis,
    samples_near_map,
)
from mmops.backends.cpu._pooling.taps import Taps, add_position_gradient
from mmops.backends.cpu._pooling.templates import (
    Image,
    Workspace,
    WorkspaceSize,
    averaging_kernels,
    bins_in_tile,
)
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import Array, flat
from mmops.backends.cpu._runtime.scratch import clear, indices, scratch
from mmops.backends.cpu._runtime.threads import run_tasks, take
from mmops.backends.cpu._simd import LANES, Real, lane_sum, load, whole_vectors
from mmops.backends.cpu._simd.feature_maps import FeatureMaps, feature_maps, read_rows
from mmops.backends.cpu._simd.matrix import Matrix


def pool_into(
    pooled: Tensor, input: Tensor, rois: Tensor, offset: Tensor | None, call: Pooling, chosen: Array | None
) -> None:
    regions = regions_of(rois, offset)
    launch.pool_into(pooled, _forward, input, *regions, regions, call, chosen)


def input_gradient(
    grad_output: Tensor,
    input: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    call: Pooling,
    chosen: Array | None = None,
) -> Tensor:
    """Of `input` it needs the shape, the dtype and the format, and no values."""
    boxes, _ = regions = regions_of(rois, offset)
    return launch.backward(_backward, grad_output, input, boxes, regions, call, chosen=chosen)


def offset_gradient(
    grad_output: Tensor, input: Tensor, rois: Tensor, offset: Tensor, call: Pooling
) -> Tensor:
    gradient = memory.empty(offset.shape, rois.dtype)
    fill_offset_gradient(gradient, grad_output, input, rois, offset, call)
    return gradient.to(offset.dtype)


def fill_offset_gradient(
    gradient: Tensor,
    grad_output: Tensor,
    input: Tensor,
    rois: Tensor,
    offset: Tensor,
    call: Pooling,
    chosen: Array | None = None,
) -> None:
    """`gradient` has the dtype of `rois`."""
    boxes, shifts = regions_of(rois, offset)
    pixels = launch.pixels_read(input, boxes, shifts, call, chosen)
    threads = launch.threads_for(grad_output, chosen)
    args = flat(gradient), feature_maps(grad_output), pixels, boxes, shifts, call
    run_tasks(_offset_gradient, threads, *args, order=launch.roi_tasks(boxes, call, threads, chosen))


def regions_of(rois: Tensor, offset: Tensor | None) -> tuple[Array, Array]:
    boxes = flat(rois)
    return boxes, boxes[:0] if offset is None else flat(offset).astype(boxes.dtype, copy=False)


class _Geometry(NamedTuple):
    offset: Array  # Of all RoIs, or empty.
    roi: int
    y: Axis  # Of the first bin.
    x: Axis
    unit_y: Real  # How far an offset of 1 moves a bin.
    unit_x: Real


@step
def most_taps(call: Pooling) -> int:
    """Return how many taps one bin can have along an axis."""
    return max(2 * call.ratio, call.height + 2, call.width + 2)


@step
def _workspace_size(call: Pooling) -> WorkspaceSize:
    """There is a slot for taps along y, then one along x for each column of bins. `lookup` counts them."""
    return WorkspaceSize((1 + call.bins_x) * most_taps(call), 1 + call.bins_x)


@step
def _locate_roi(regions: tuple[Array, Array], roi: int, call: Pooling) -> _Geometry:
    rois, offset = regions
    (y, unit_y), (x, unit_x) = roi_axis(rois, roi, Y, call), roi_axis(rois, roi, X, call)
    return _Geometry(offset, roi, y, x, unit_y, unit_x)


@step
def axis_taps(
    work: Workspace,
    slopes: Array | None,
    at: int,
    axis: Axis,
    length: int,
    stride: int,
    ratio: int,
    rois: Array,
) -> int:
    """Average a bin's samples along one axis into taps from `at` on, and return how many those are.

    `slopes`, unless None, gets the derivatives of their weights by the bin's position. The count is -1 if
    that position is not finite.
    """
    if not math.isfinite(axis.start):
        return -1
    offsets, weights, _ = work
    real = weights.dtype.type
    first, count = samples_near_map(axis, length, ratio, rois)
    per_sample, zero = real(1) / real(axis.samples), real(0)
    last, end = -2, at
    low_weight = high_weight = low_slope = high_slope = zero
    for number in range(count):
        low, high, fraction, position = neighbours_of(axis, first, number, length, rois)
        if low < 0:
            continue
        # Of this sample's two pixels, so many are not also those of the sample before.
        new = low - last if last <= low <= last + 1 else 2
        last, end = low, end + new
        low_weight = (low_weight if new == 0 else high_weight if new == 1 else zero) + (
            real(1) - real(fraction)
        )
        high_weight = (high_weight if new == 0 else zero) + real(fraction)
        offsets[end - 2], offsets[end - 1] = low * stride, high * stride
        weights[end - 2], weights[end - 1] = low_weight * per_sample, high_weight * per_sample
        if slopes is not None:
            slope = per_sample if position >= 0 and high > low else zero
            low_slope = (low_slope if new == 0 else high_slope if new == 1 else zero) - slope
            high_slope = (high_slope if new == 0 else zero) + slope
            slopes[end - 2], slopes[end - 1] = low_slope, high_slope
    return end - at


@step
def _taps_of(
    work: Workspace, slopes: Array | None, image: Image, geometry: _Geometry, bin: Bin, call: Pooling
) -> Taps:
    """With no offsets, a bin reuses the taps of the first bins of its row and of its column."""
    (offsets, weights, counts), (row, column), offset = work, bin, geometry.offset
    bins, is_moved, zero = call.bins_y * call.bins_x, len(offset) > 0, offset.dtype.type(0)
    own_offset, slot = 2 * geometry.roi * bins + row * call.bins_x + column, 1 if is_moved else 1 + column
    at = slot * most_taps(call)
    if is_moved or column == 0:
        shift = geometry.unit_y * offset[own_offset + Y * bins] if is_moved else zero
        axis = bin_axis(geometry.y, row, shift, offset)
        counts[0] = axis_taps(work, slopes, 0, axis, call.height, image.row_stride, call.ratio, offset)
    if is_moved or row == 0:
        shift = geometry.unit_x * offset[own_offset + X * bins] if is_moved else zero
        axis = bin_axis(geometry.x, column, shift, offset)
        counts[slot] = axis_taps(work, slopes, at, axis, call.width, image.pixel_stride, call.ratio, offset)
    return Taps(offsets, weights, 0, -1 if counts[slot] < 0 else counts[0], at, at + counts[slot])


_forward, _backward = averaging_kernels(_workspace_size, _locate_roi, _taps_of)


@kernel
def _offset_gradient(
    queue: Array,
    gradient: Array,
    grad_output: FeatureMaps,
    input: Array,
    rois: Array,
    offset: Array,
    call: Pooling,
) -> None:
    """A task is one RoI."""
    channels, bins, tile_stride = call.channels, call.bins_y * call.bins_x, whole_vectors(call.channels)
    in_tile, entries = bins_in_tile(tile_stride, grad_output.channels_last), 2 * most_taps(call)
    tile, totals = scratch(input, in_tile * tile_stride), scratch(input, 2 * LANES)
    work, slopes = Workspace(indices(entries), scratch(input, entries), indices(2)), scratch(input, entries)
    roi = take(queue)
    while 5 * roi < len(rois):
        origin = int(rois[5 * roi]) * call.height * call.width * channels
        image, geometry = (
            Image(input, origin, call.width * channels, channels),
            _locate_roi((rois, offset), roi, call),
        )
        bin, first, end = Bin(0, 0), 0, 0
        for number in range(bins):
            if number == end:
                first, end = number, min(number + in_tile, bins)
                read_rows(Matrix(tile, 0, tile_stride), grad_output, roi, (first, end), (0, channels))
            taps, at = _taps_of(work, slopes, image, geometry, bin, call), (number - first) * tile_stride
            clear(totals)
            add_position_gradient(channels, (totals, tile, at, input, origin, slopes, taps))
            by_y, by_x = lane_sum(load(totals, 0)), lane_sum(load(totals, LANES))
            gradient[(2 * roi + Y) * bins + number] = by_y * geometry.unit_y if by_y != 0 else 0
            gradient[(2 * roi + X) * bins + number] = by_x * geometry.unit_x if by_x != 0 else 0
            bin = next_bin(bin, call)
        roi = take(queue)
