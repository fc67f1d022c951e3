"""Precise RoI pooling.

The bilinear surface is a sum of tents, one on each pixel. So a bin's weight for a pixel is the mean of that
tent along y times its mean along x. No rounding of an RoI makes that jump, so RoIs are always float64.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._pooling import launch
from mmops.backends.cpu._pooling.bins import Bin, Pooling, X, Y, next_bin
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
from mmops.backends.cpu._simd import LANES, lane_sum, load, whole_vectors
from mmops.backends.cpu._simd.feature_maps import FeatureMaps, feature_maps, read_rows
from mmops.backends.cpu._simd.matrix import Matrix


@backend.kernel("prroi_pool", dtypes=memory.WIDE_DTYPES, memory_format=launch.FORMATS)
def prroi_pool(features: Tensor, rois: Tensor, output_size: Sequence[int], scale: float) -> Tensor:
    boxes, call = flat(rois).astype(np.float64), launch.describe(features, output_size, scale)
    return launch.forward(_forward, features, boxes, boxes[:0], boxes, call)


@prroi_pool.backward(deterministic=True)
def prroi_pool_backward(
    grad_output: Tensor,
    features: Tensor,
    rois: Tensor,
    output_size: Sequence[int],
    scale: float,
    needs_grad: Sequence[bool],
) -> tuple[Tensor | None, Tensor | None]:
    boxes, call = flat(rois).astype(np.float64), launch.describe(features, output_size, scale)
    grad_features = grad_rois = None
    if needs_grad[0]:
        grad_features = launch.backward(_backward, grad_output, features, boxes, boxes, call)
    if needs_grad[1]:
        sums, pixels = (
            torch.zeros_like(rois, dtype=torch.float64),
            launch.pixels_read(features, boxes, boxes[:0], call),
        )
        args = flat(sums), feature_maps(grad_output), pixels, boxes, call
        run_tasks(
            _corner_gradients, launch.threads_for(grad_output), *args, order=launch.spatial_order(boxes, call)
        )
        grad_rois = sums.to(rois.dtype)
    return grad_features, grad_rois


class _Side(NamedTuple):
    """An RoI along x or y."""

    start: float
    bin_size: float
    bins: int
    length: int  # Of the map.


class _Geometry(NamedTuple):
    is_finite: bool
    y: _Side
    x: _Side


@step
def _most_taps(call: Pooling) -> int:
    return max(call.height, call.width)


@step
def _workspace_size(call: Pooling) -> WorkspaceSize:
    """There is a slot for taps along y, then one along x for each column of bins. `lookup` counts them."""
    return WorkspaceSize((1 + call.bins_x) * _most_taps(call), 1 + call.bins_x)


@step
def _side(rois: Array, at: int, bins: int, length: int, scale: float) -> _Side:
    return _Side(rois[at] * scale, (rois[at + 2] - rois[at]) * scale / bins, bins, length)


@step
def _locate_roi(rois: Array, roi: int, call: Pooling) -> _Geometry:
    y = _side(rois, 5 * roi + 1 + Y, call.bins_y, call.height, call.scale)
    x = _side(rois, 5 * roi + 1 + X, call.bins_x, call.width, call.scale)
    is_finite = math.isfinite(y.start + y.bins * y.bin_size) and math.isfinite(x.start + x.bins * x.bin_size)
    return _Geometry(is_finite, y, x)


@step
def _overlap(start: float, size: float) -> tuple[float, float]:
    """Return the share of a bin that lies from 0 to 1, and the middle of that part."""
    length = max(min(size, 1.0, 1 - start, start + size), 0.0)
    return length / size, min(max(start, 0.0), 1.0) + length / 2


@step
def _tent_mean(start: float, size: float, pixel: int) -> float:
    (before, rise), (after, fall) = _overlap(start - (pixel - 1), size), _overlap(start - pixel, size)
    return before * rise + after * (1 - fall)


@step
def _edge_slopes(start: float, size: float, pixel: int, mean: float) -> tuple[float, float]:
    """Return the derivatives of a tent's mean by the start and by the end of the bin."""
    low, high = start - pixel, start + size - pixel
    if np.floor(low) == np.floor(high):  # The differences below would be lost in a tiny bin.
        slope = 0.5 if -1 <= low < 0 else -0.5 if 0 <= low < 1 else 0.0
        return slope, slope
    return (mean - max(1 - abs(low), 0.0)) / size, (max(1 - abs(high), 0.0) - mean) / size


@step
def _axis_taps(
    work: Workspace, slopes: tuple[Array, Array] | None, at: int, side: _Side, number: int, stride: int
) -> int:
    """Put the taps of bin `number` from `at` on, and return how many those are.

    `slopes`, unless None, gets the derivatives of their weights by the RoI's start and by its end.
    """
    start, size = side.start + number * side.bin_size, side.bin_size
    if not size > 0:
        return 0
    first = int(min(max(np.floor(start), 0), side.length))
    count = int(min(max(np.floor(start + size) + 2, 0), side.length)) - first
    for tap in range(count):
        mean = _tent_mean(start, size, first + tap)
        work.integers[at + tap], work.floats[at + tap] = (first + tap) * stride, mean
        if slopes is not None:
            by_start, by_end = _edge_slopes(start, size, first + tap, mean)
            by_roi_end = (by_start * number + by_end * (number + 1)) / side.bins
            slopes[0][at + tap], slopes[1][at + tap] = by_start + by_end - by_roi_end, by_roi_end
    return count


@step
def _taps_of(
    work: Workspace,
    slopes: tuple[Array, Array] | None,
    image: Image,
    geometry: _Geometry,
    bin: Bin,
    call: Pooling,
) -> Taps:
    """A bin reuses the taps of the first bins of its row and of its column."""
    (offsets, weights, counts), (row, column) = work, bin
    if not geometry.is_finite:
        return Taps(offsets, weights, 0, -1, 0, 0)
    at = (1 + column) * _most_taps(call)
    if column == 0:
        counts[0] = _axis_taps(work, slopes, 0, geometry.y, row, image.row_stride)
    if row == 0:
        counts[1 + column] = _axis_taps(work, slopes, at, geometry.x, column, image.pixel_stride)
    return Taps(offsets, weights, 0, counts[0], at, at + counts[1 + column])


_forward, _backward = averaging_kernels(_workspace_size, _locate_roi, _taps_of)


@kernel
def _corner_gradients(
    queue: Array, gradient: Array, grad_output: FeatureMaps, input: Array, rois: Array, call: Pooling
) -> None:
    """A task is one RoI, which adds to its row of `gradient`."""
    channels, bins, tile_stride = call.channels, call.bins_y * call.bins_x, whole_vectors(call.channels)
    in_tile, (entries, lookup) = bins_in_tile(tile_stride, grad_output.channels_last), _workspace_size(call)
    tile, totals = scratch(input, in_tile * tile_stride), scratch(input, 2 * LANES)
    work = Workspace(indices(entries), scratch(input, entries), indices(lookup))
    slopes = scratch(input, entries), scratch(input, entries)
    roi = take(queue)
    while 5 * roi < len(rois):
        origin = int(rois[5 * roi]) * call.height * call.width * channels
        image, geometry = Image(input, origin, call.width * channels, channels), _locate_roi(rois, roi, call)
        bin, first, end = Bin(0, 0), 0, 0
        for number in range(bins):
            if number == end:
                first, end = number, min(number + in_tile, bins)
                read_rows(Matrix(tile, 0, tile_stride), grad_output, roi, (first, end), (0, channels))
            taps, at = _taps_of(work, slopes, image, geometry, bin, call), (number - first) * tile_stride
            for corner in range(2):
                clear(totals)
                add_position_gradient(channels, (totals, tile, at, input, origin, slopes[corner], taps))
                gradient[5 * roi + 1 + 2 * corner + Y] += lane_sum(load(totals, 0)) * call.scale
                gradient[5 * roi + 1 + 2 * corner + X] += lane_sum(load(totals, LANES)) * call.scale
            bin = next_bin(bin, call)
        roi = take(queue)
