from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._pooling import binwise, launch
from mmops.backends.cpu._pooling.bins import Pooling, X, Y
from mmops.backends.cpu._pooling.binwise import larger, room_for_maxima
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import step
from mmops.backends.cpu._runtime.memory import Array, flat
from mmops.backends.cpu._simd.blocks import store_block
from mmops.backends.cpu._simd.vectors import LANES, is_nan, load, load_first, splat, store, where


@backend.kernel("roi_pool", dtypes=memory.ALL_DTYPES, memory_format=launch.FORMATS)
def roi_pool(input: Tensor, rois: Tensor, output_size: Sequence[int], scale: float) -> Tensor:
    boxes = flat(rois)
    return launch.pool(_pool, input, boxes, boxes[:0], boxes, launch.describe(input, output_size, scale))


@roi_pool.backward(deterministic=True)
def roi_pool_backward(
    grad_output: Tensor, input: Tensor, rois: Tensor, output_size: Sequence[int], scale: float
) -> Tensor:
    boxes, call = flat(rois), launch.describe(input, output_size, scale)
    return launch.spread(_spread, grad_output, input, boxes, boxes, call, reads=True)


@step
def _span(
    rois: Array, roi: int, plane: int, number: int, bins: int, length: int, scale: float
) -> tuple[int, int, bool]:
    """Return a bin's range of pixels along one axis, and whether the RoI is finite."""
    real = rois.dtype.type
    start = rois[5 * roi + 1 + plane] * real(scale)
    extent = (rois[5 * roi + 3 + plane] + real(1)) * real(scale) - start
    if not 0 < extent < math.inf:
        return 0, 0, math.isfinite(extent)
    size = extent / real(bins)
    first, last = np.floor(real(number) * size + start), np.ceil(real(number + 1) * size + start)
    return int(min(max(first, 0), length)), int(min(max(last, 0), length)), True


@step
def _frame(rois: Array, roi: int, call: Pooling) -> tuple[Array, int]:
    return rois, roi


@step
def _window(frame: Any, bin: Any, call: Pooling) -> tuple[Any, Any]:
    y = _span(frame[0], frame[1], Y, bin[0], call.bins_y, call.height, call.scale)
    return y, _span(frame[0], frame[1], X, bin[1], call.bins_x, call.width, call.scale)


@step
def _pool_bin(
    tile: Array, at: int, maps: Any, count: int, taps: Any, frame: Any, bin: Any, call: Pooling
) -> None:
    (top, bottom, finite_y), (left, right, finite_x) = _window(frame, bin, call)
    rows, origin, pitch, stride = maps
    is_filled = top < bottom and left < right
    start = splat(tile, -math.inf if is_filled else 0.0 if finite_y and finite_x else math.nan)
    whole = count - count % (4 * LANES)
    for channel in range(0, whole, 4 * LANES):
        m0 = m1 = m2 = m3 = start
        for y in range(top, bottom):
            for x in range(left, right):
                pixel = origin + y * pitch + x * stride + channel
                m0, m1 = larger(load(rows, pixel), m0), larger(load(rows, pixel + 16), m1)
                m2, m3 = larger(load(rows, pixel + 32), m2), larger(load(rows, pixel + 48), m3)
        store_block(tile, at + channel, (m0, m1, m2, m3))
    for channel in range(whole, count, LANES):
        m0 = start
        for y in range(top, bottom):
            for x in range(left, right):
                m0 = larger(load_first(rows, origin + y * pitch + x * stride + channel, count - channel), m0)
        store(tile, at + channel, m0)


@step
def _spread_bin(
    tile: Array, at: int, sums: Any, maps: Any, count: int, taps: Any, frame: Any, bin: Any, call: Pooling
) -> None:
    """The first pixel that equals the largest takes the gradient, and leaves 0 for the others."""
    _pool_bin(taps[1], 0, maps, count, taps, frame, bin, call)
    (top, bottom, _), (left, right, _) = _window(frame, bin, call)
    for channel in range(0, count, LANES):
        unclaimed, largest = load(tile, at + channel), load(taps[1], channel)
        for y in range(top, bottom):
            for x in range(left, right):
                values = load_first(maps[0], maps[1] + y * maps[2] + x * maps[3] + channel, count - channel)
                claims, to = (values == largest) | is_nan(values), y * sums[2] + x * sums[3] + channel
                store(sums[0], to, load(sums[0], to) + where(claims, unclaimed, 0))
                unclaimed = where(claims, 0, unclaimed)


_pool = binwise.pooling_kernel(room_for_maxima, _frame, _pool_bin)
_spread = binwise.spreading_kernel(room_for_maxima, _frame, _spread_bin)
