from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from mmops.backends.cpu import _binwise, _memory, _pooling, backend
from mmops.backends.cpu._bins import Pooling, X, Y
from mmops.backends.cpu._jit import step
from mmops.backends.cpu._memory import Array
from mmops.backends.cpu._simd import LANES, is_nan, load, load_first, splat, store, where


@backend.kernel("roi_pool", dtypes=_memory.ALL_DTYPES, memory_format=_pooling.FORMATS)
def roi_pool(input: Tensor, rois: Tensor, output_size: Sequence[int], scale: float) -> Tensor:
    return _pooling.pool_binwise(_pool, input, rois, _pooling.describe(input, output_size, scale))


@roi_pool.backward(deterministic=True)
def roi_pool_backward(
    grad_output: Tensor, input: Tensor, rois: Tensor, output_size: Sequence[int], scale: float
) -> Tensor:
    return _pooling.spread_binwise(
        _spread, grad_output, input, rois, _pooling.describe(input, output_size, scale)
    )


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
def _window(rois: Array, roi: int, bin: int, call: Pooling) -> tuple[Any, Any]:
    y = _span(rois, roi, Y, bin // call.bins_x, call.bins_y, call.height, call.scale)
    return y, _span(rois, roi, X, bin % call.bins_x, call.bins_x, call.width, call.scale)


@step
def _larger(values: Any, largest: Any) -> Any:
    return where((values > largest) | is_nan(values), values, largest)


@step
def _pool_bin(
    tile: Array, at: int, rows: Array, rois: Array, roi: int, bin: int, channels: Any, call: Pooling
) -> None:
    (top, bottom, finite_y), (left, right, finite_x) = _window(rois, roi, bin, call)
    count, first_row = channels[1] - channels[0], int(rois[5 * roi]) * call.height
    start = splat(
        tile, -math.inf if top < bottom and left < right else 0.0 if finite_y and finite_x else math.nan
    )
    whole = count - count % (4 * LANES)
    for channel in range(0, whole, 4 * LANES):
        m0 = m1 = m2 = m3 = start
        for y in range(top, bottom):
            for x in range(left, right):
                pixel = ((first_row + y) * call.width + x) * call.channels + channels[0] + channel
                m0, m1 = _larger(load(rows, pixel), m0), _larger(load(rows, pixel + 16), m1)
                m2, m3 = _larger(load(rows, pixel + 32), m2), _larger(load(rows, pixel + 48), m3)
        largest = (m0, m1, m2, m3)
        for vector in range(4):
            store(tile, at + channel + vector * LANES, largest[vector])
    for channel in range(whole, count, LANES):
        m0 = start
        for y in range(top, bottom):
            for x in range(left, right):
                pixel = ((first_row + y) * call.width + x) * call.channels + channels[0] + channel
                m0 = _larger(load_first(rows, pixel, count - channel), m0)
        store(tile, at + channel, m0)


@step
def _spread_bin(
    sums: Array,
    tile: Array,
    at: int,
    largest: Array,
    rows: Array,
    rois: Array,
    roi: int,
    bin: int,
    channels: Any,
    call: Pooling,
) -> None:
    """The first pixel that equals the largest takes the gradient, and leaves 0 for the others."""
    _pool_bin(largest, 0, rows, rois, roi, bin, channels, call)
    (top, bottom, _), (left, right, _) = _window(rois, roi, bin, call)
    count, origin = channels[1] - channels[0], int(rois[5 * roi]) * call.height * call.width
    for channel in range(0, count, LANES):
        unclaimed, wanted = load(tile, at + channel), load(largest, channel)
        for y in range(top, bottom):
            for pixel in range(y * call.width + left, y * call.width + right):
                values = load_first(
                    rows, (origin + pixel) * call.channels + channels[0] + channel, count - channel
                )
                claims, to = (values == wanted) | is_nan(values), pixel * len(largest) + channel
                store(sums, to, load(sums, to) + where(claims, unclaimed, 0))
                unclaimed = where(claims, 0, unclaimed)


_pool = _binwise.pooling_kernel(_pool_bin)
_spread = _binwise.spreading_kernel(_spread_bin)
