"""RoIAlign of rotated regions.

Its weights are not separable, so a bin's samples are merged into one list of pixels, each read once.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._pooling import binwise, launch
from mmops.backends.cpu._pooling.bins import Pooling, bin_axis, sample_at, samples_near_map
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import step
from mmops.backends.cpu._runtime.memory import Array, flat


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
    return launch.pool(_pool, input, boxes, boxes[:0], (flat(rois), clockwise), call)


@roi_align_rotated.backward(deterministic=True)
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
    return launch.spread(_spread, grad_output, input, _enclosing(rois), (flat(rois), clockwise), call)


def _enclosing(rois: Tensor) -> Array:
    """Give each RoI an upright one that holds it at any angle."""
    wide = flat(rois).reshape(-1, 6).astype(np.float64)
    with np.errstate(all="ignore"):
        radius = np.hypot(wide[:, 3:4], wide[:, 4:5]) / 2
        return np.concatenate([wide[:, :1], wide[:, 1:3] - radius, wide[:, 1:3] + radius], axis=1).ravel()


@step
def _room(call: Pooling) -> tuple[int, int]:
    return call.height * call.width + 1, call.height * call.width


@step
def _side(
    extent: Any, bins: int, centre: Any, along: Any, rois: Array, call: Pooling
) -> tuple[Any, Any, int]:
    """Return the axis of the first bin along one side, and where along it the map starts, and its length."""
    real = rois.dtype.type
    extent = extent if call.aligned else max(extent, real(1))
    size = extent / real(bins)
    grid = real(call.ratio) if call.ratio else np.ceil(size) if size > 0 else real(0)
    middle = ((call.width - 1) / 2 - centre[0]) * along[0] + ((call.height - 1) / 2 - centre[1]) * along[1]
    reach = (call.width + 1) / 2 * abs(along[0]) + (call.height + 1) / 2 * abs(along[1])
    return (-extent / real(2), size, grid), real(middle - reach), int(2 * reach) + 1


@step
def _frame(regions: Any, roi: int, call: Pooling) -> tuple[Any, ...]:
    """Return the RoIs, whether this is finite, its centre, cosine and sine, and its sides: down, across."""
    rois, clockwise = regions
    real = rois.dtype.type
    scale, shift = real(call.scale), real(0.5 if call.aligned else 0)
    centre = rois[6 * roi + 1] * scale - shift, rois[6 * roi + 2] * scale - shift
    w, h, angle = rois[6 * roi + 3] * scale, rois[6 * roi + 4] * scale, rois[6 * roi + 5]
    finite = 0 * centre[0] + 0 * centre[1] + 0 * w + 0 * h + 0 * angle == 0
    angle = (-angle if clockwise else angle) if finite else real(0)
    cos, sin = math.cos(angle), math.sin(angle)
    down, across = (
        _side(h, call.bins_y, centre, (sin, cos), rois, call),
        _side(w, call.bins_x, centre, (cos, -sin), rois, call),
    )
    return rois, finite, centre, cos, sin, down, across


@step
def _samples(side: Any, number: int, rois: Array, call: Pooling) -> tuple[Any, Any, Any, int]:
    """Return the position of a bin's first sample that can touch the map, their spacing, weight and count."""
    real = rois.dtype.type
    start, size, grid = bin_axis(side[0], number, real(0), rois)
    first, count = samples_near_map((start - side[1], size, grid), side[2], call.ratio, rois)
    return start + (first + real(0.5)) * size / grid, size / grid, real(1) / grid, count


@step
def _add_tap(taps: Any, end: int, y: int, x: int, weight: Any, maps: Any, call: Pooling) -> int:
    """Add to a pixel's weight, appending the pixel if it is new, and return the list's new end."""
    pixels, weights, places = taps
    pixel, key = y * maps[2] + x * maps[3], np.uint64(y * call.width + x)
    # `places` is never cleared: a stale place fails the comparison. Unsigned indices skip a test.
    new = np.uint64(end)
    pixels[new], weights[new] = pixel, 0
    place = min(np.uint64(places[key]), new)
    place = place if pixels[place] == pixel else new
    places[key] = place
    weights[place] += weight
    return end + (place == new)


@step
def _weigh_bin(taps: Any, slopes: None, maps: Any, frame: Any, bin: Any, call: Pooling) -> tuple[int, ...]:
    """List a bin's pixels and weights, and return them as `taps` takes them: as one row."""
    rois, finite, (cx, cy), cos, sin, down, across = frame
    if not finite:
        return 0, -1, 0, 0
    real, summed = rois.dtype.type, taps[1].dtype.type
    top, row_spacing, row_weight, rows = _samples(down, bin[0], rois, call)
    left, spacing, weight, columns = _samples(across, bin[1], rois, call)
    weight, end, zero = summed(row_weight * weight), 0, real(0)
    for row in range(rows):
        v = top + real(row) * row_spacing
        for column in range(columns):
            u = left + real(column) * spacing
            y = sample_at((v * cos - u * sin + cy, zero, real(1)), zero, 0, call.height, rois)
            x = sample_at((v * sin + u * cos + cx, zero, real(1)), zero, 0, call.width, rois)
            if y[0] >= 0 and x[0] >= 0:
                lower, right = summed(y[2]) * weight, summed(x[2])
                upper = weight - lower
                end = _add_tap(taps, end, y[0], x[0], upper - upper * right, maps, call)
                end = _add_tap(taps, end, y[0], x[1], upper * right, maps, call)
                end = _add_tap(taps, end, y[1], x[0], lower - lower * right, maps, call)
                end = _add_tap(taps, end, y[1], x[1], lower * right, maps, call)
    taps[0][end], taps[1][end] = 0, 1
    return end, end + 1, 0, end


_pool, _spread = binwise.averaging_kernels(_room, _frame, _weigh_bin)
