"""Where a bin's samples lie, and bilinear interpolation that is clamped up to a pixel off the map."""

from typing import NamedTuple

import triton
import triton.language as tl

from mmops.backends.cuda._math import divided, load_widened
from mmops.backends.cuda._sums import add_to


class Axis(NamedTuple):
    """Along one side of each bin: `count` samples from number `first` of `grid` can touch the map."""

    start: tl.tensor
    size: tl.tensor
    grid: tl.tensor
    first: tl.tensor
    count: tl.tensor


class Taps(NamedTuple):
    """The two pixels around a position along one axis, and the weight of `high`."""

    low: tl.tensor
    high: tl.tensor
    fraction: tl.tensor
    inside: tl.tensor


@triton.jit
def sampled_axis(
    start: tl.tensor,
    size: tl.tensor,
    valid: tl.tensor,
    sampling_ratio: tl.int32,
    map_start: tl.tensor,
    map_end: tl.tensor,
    most: tl.tensor,
) -> Axis:
    """Leave out the adaptive samples that are well off the map, which bounds the loops for any RoI.

    They are over half a pixel apart. `most` caps their count where rounding hides that.
    """
    start, size = tl.where(valid, start, 0.0), tl.where(valid, size, 0.0)
    grid = tl.maximum(tl.ceil(size), 0.0)
    step = divided(tl.where(grid > 1, size, 1.0), tl.maximum(grid, 1.0))
    first = tl.minimum(tl.maximum(tl.floor(divided(map_start - start, step)) - 2, 0.0), grid)
    last = tl.minimum(tl.ceil(divided(map_end - start, step)) + 2, grid)
    count = tl.minimum(tl.where(last > first, last - first, 0.0), most).to(tl.int32)
    fixed = sampling_ratio > 0
    return Axis(
        start,
        size,
        tl.where(fixed, sampling_ratio.to(grid.dtype), tl.maximum(grid, 1.0)),
        tl.where(fixed, 0.0, first),
        tl.where(valid, tl.where(fixed, sampling_ratio, count), 0),
    )


@triton.jit
def most_samples(y: Axis, x: Axis) -> tl.tuple:
    """Return the trip counts of a tile's loops over rows and columns of samples."""
    return tl.max(tl.where(x.count > 0, y.count, 0)), tl.max(tl.where(y.count > 0, x.count, 0))


@triton.jit
def position(axis: Axis, sample: tl.int32) -> tl.tensor:
    return axis.start + divided((axis.first + sample + 0.5) * axis.size, axis.grid)


@triton.jit
def averaged(total: tl.tensor, y: Axis, x: Axis) -> tl.tensor:
    """Divide by the number of samples, which may be too large for a float."""
    one = tl.full(y.grid.shape, 1.0, total.dtype)
    return total * divided(one, y.grid) * divided(one, x.grid)


@triton.jit
def taps_at(at: tl.tensor, wanted: tl.tensor, length: tl.int32) -> Taps:
    inside = wanted & (at >= -1) & (at <= length)
    clamped = tl.minimum(tl.where(inside & (at >= 0), at, 0.0), (length - 1).to(at.dtype))
    low = clamped.to(tl.int32)
    return Taps(low, tl.minimum(low + 1, length - 1), clamped - low, inside)


@triton.jit
def taps_of(axis: Axis, sample: tl.int32, length: tl.int32) -> Taps:
    return taps_at(position(axis, sample), sample < axis.count, length)


@triton.jit
def corner_values(
    origin: tl.tensor, y: Taps, x: Taps, mask: tl.tensor, width: tl.int32, channels: tl.tensor
) -> tl.tuple:
    """Load the four pixels around each sample, row by row. `origin` points into NHWC maps."""
    mask &= y.inside & x.inside
    top, bottom = y.low * width, y.high * width
    return (
        load_widened(origin + (top + x.low).to(tl.int64) * channels, mask),
        load_widened(origin + (top + x.high).to(tl.int64) * channels, mask),
        load_widened(origin + (bottom + x.low).to(tl.int64) * channels, mask),
        load_widened(origin + (bottom + x.high).to(tl.int64) * channels, mask),
    )


@triton.jit
def add_sample(total: tl.tensor, corners: tl.tuple, y: Taps, x: Taps) -> tl.tensor:
    down, right = y.fraction.to(total.dtype), x.fraction.to(total.dtype)
    total = tl.fma(corners[0], (1 - down) * (1 - right), total)
    total = tl.fma(corners[1], (1 - down) * right, total)
    total = tl.fma(corners[2], down * (1 - right), total)
    return tl.fma(corners[3], down * right, total)


@triton.jit
def tap_weights(taps: Taps) -> tl.tuple:
    return tl.where(taps.inside, 1 - taps.fraction, 0.0), tl.where(taps.inside, taps.fraction, 0.0)


@triton.jit
def spread(
    sums: tl.tuple,
    origin: tl.tensor,
    gradient: tl.tensor,
    y: Taps,
    x: Taps,
    y_weights: tl.tuple,
    x_weights: tl.tuple,
    mask: tl.tensor,
    width: tl.int32,
    channels: tl.tensor,
) -> None:
    """Add `gradient` to the four pixels around each sample. A pixel of no weight costs no atomic."""
    for row in tl.static_range(2):
        for column in tl.static_range(2):
            weight = (y_weights[row] * x_weights[column]).to(gradient.dtype)
            pixel = (y.high if row else y.low) * width + (x.high if column else x.low)
            add_to(sums, origin + pixel.to(tl.int64) * channels, gradient * weight, mask & (weight != 0))
