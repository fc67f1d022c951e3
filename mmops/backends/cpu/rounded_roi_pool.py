"""RoIPool by torchvision's rule, with the place of each maximum."""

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
from mmops.backends.cpu._pooling.templates import bins_in_tile
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import Array, flat
from mmops.backends.cpu._runtime.scratch import clear, scratch
from mmops.backends.cpu._runtime.threads import run_parts, run_tasks, take, thread_count
from mmops.backends.cpu._simd import LANES, Real, load_first, splat, store, where, whole_vectors
from mmops.backends.cpu._simd.feature_maps import FeatureMaps, Range, feature_maps, write_rows
from mmops.backends.cpu._simd.matrix import Matrix

_LOWEST = torch.finfo(torch.float32).min
_CHANNELS_AT_ONCE = 4


@backend.kernel("rounded_roi_pool", dtypes=memory.WIDE_DTYPES, memory_format=launch.FORMATS)
def rounded_roi_pool(
    input: Tensor, rois: Tensor, output_size: Sequence[int], scale: float
) -> tuple[Tensor, Tensor]:
    boxes, call = flat(rois), launch.describe(input, output_size, scale)
    shape = len(rois), call.channels, *output_size
    pooled, winners = memory.empty(shape, input.dtype), memory.empty(shape, torch.int32)
    args = feature_maps(pooled), flat(winners), launch.pixels_read(input, boxes, boxes[:0], call), boxes, call
    run_tasks(_forward, launch.threads_for(pooled), *args, order=launch.spatial_order(boxes, call))
    return pooled, winners


@rounded_roi_pool.backward(deterministic=True, stand_ins=True)
def rounded_roi_pool_backward(
    grad_output: Tensor,
    input: Tensor,
    rois: Tensor,
    output_size: Sequence[int],
    scale: float,
    saved: tuple[Tensor],
) -> Tensor:
    grad_input, call = memory.empty(input.shape, input.dtype), launch.describe(input, output_size, scale)
    args = flat(grad_input), flat(grad_output.contiguous()), flat(saved[0].contiguous()), flat(rois), call
    run_parts(_backward, thread_count(8 * grad_output.numel() + input.numel()), call.channels, *args)
    return grad_input


class _Side(NamedTuple):
    """An RoI along x or y. The size of its bins is NaN unless its corners are finite."""

    start: Real
    bin_size: Real


@step
def _rounded(rois: Array, at: int, scale: float) -> Real:
    """Halves go away from zero."""
    real = rois.dtype.type
    scaled = rois[at] * real(scale)
    whole = np.trunc(scaled)
    return whole + real(math.copysign(1, scaled) if abs(scaled - whole) >= 0.5 else 0)


@step
def _side(rois: Array, at: int, bins: int, scale: float) -> _Side:
    real, start = rois.dtype.type, _rounded(rois, at, scale)
    span = _rounded(rois, at + 2, scale) - start
    return _Side(start, max(span + real(1), real(1)) / real(bins) if math.isfinite(span) else real(math.nan))


@step
def _pixels_along(side: _Side, number: int, length: int, rois: Array) -> Range:
    real = rois.dtype.type
    first = np.floor(real(number) * side.bin_size) + side.start
    end = np.ceil(real(number + 1) * side.bin_size) + side.start
    return int(min(max(first, 0), length)), int(min(max(end, 0), length))


@step
def _pool_bin(
    maxima: Array,
    places: Array,
    at: int,
    image: Array,
    rows: Range,
    columns: Range,
    empty: float,
    call: Pooling,
) -> None:
    """Put a bin's channels at `maxima[at]`, and their pixels' numbers at `places[at]`."""
    has_pixels = rows[0] < rows[1] and columns[0] < columns[1]
    for channel in range(0, call.channels, LANES):
        best, place = splat(maxima, _LOWEST if has_pixels else empty), splat(maxima, -1.0)
        for y in range(rows[0], rows[1]):
            for pixel in range(y * call.width + columns[0], y * call.width + columns[1]):
                values = load_first(image, pixel * call.channels + channel, call.channels - channel)
                wins = values > best
                best, place = where(wins, values, best), where(wins, pixel, place)
        store(maxima, at + channel, best)
        store(places, at + channel, place)


@kernel
def _forward(
    queue: Array, pooled: FeatureMaps, winners: Array, pixels: Array, rois: Array, call: Pooling
) -> None:
    """A task is one RoI. Its pixels' numbers are floats until they have been transposed."""
    channels, bins, stride = call.channels, pooled.pixels, whole_vectors(call.channels)
    in_tile, per_image = bins_in_tile(stride, False), call.height * call.width * channels
    maxima, places = scratch(pixels, in_tile * stride), scratch(pixels, in_tile * stride)
    numbers = FeatureMaps(scratch(pixels, channels * bins), channels, bins, False)
    roi = take(queue)
    while 5 * roi < len(rois):
        image = pixels[int(rois[5 * roi]) * per_image :]
        y = _side(rois, 5 * roi + 1 + Y, call.bins_y, call.scale)
        x = _side(rois, 5 * roi + 1 + X, call.bins_x, call.scale)
        is_finite, bin = math.isfinite(y.bin_size) and math.isfinite(x.bin_size), Bin(0, 0)
        for first in range(0, bins, in_tile):
            end = min(first + in_tile, bins)
            for at in range(0, (end - first) * stride, stride):
                rows = _pixels_along(y, bin.row, call.height, rois) if is_finite else (0, 0)
                columns = _pixels_along(x, bin.column, call.width, rois) if is_finite else (0, 0)
                _pool_bin(maxima, places, at, image, rows, columns, 0.0 if is_finite else math.nan, call)
                bin = next_bin(bin, call)
            for tile, maps, item in ((maxima, pooled, roi), (places, numbers, 0)):
                write_rows(Matrix(tile, 0, stride), maps, item, (first, end), (0, channels))
        for at in range(channels * bins):
            winners[np.uintp(roi * channels * bins + at)] = np.int32(numbers.data[at])
        roi = take(queue)


@kernel
def _backward(
    begin: int, end: int, grad_input: Array, grad_output: Array, winners: Array, rois: Array, call: Pooling
) -> None:
    """A thread has some channels, and goes through them a few at a time, which then stay in its cache."""
    area, bins = call.height * call.width, call.bins_y * call.bins_x
    for first in range(begin, end, _CHANNELS_AT_ONCE):
        last = min(first + _CHANNELS_AT_ONCE, end)
        for image in range(call.images):
            clear(grad_input[(image * call.channels + first) * area : (image * call.channels + last) * area])
            for roi in range(len(rois) // 5):
                if int(rois[5 * roi]) != image:
                    continue
                for channel in range(first, last):
                    plane, own = (
                        (image * call.channels + channel) * area,
                        (roi * call.channels + channel) * bins,
                    )
                    for at in range(own, own + bins):
                        pixel = np.int64(winners[np.uintp(at)])
                        if 0 <= pixel < area:
                            grad_input[np.uintp(plane + pixel)] += grad_output[np.uintp(at)]
