"""Bilinear samples that are clamped up to a pixel off the map, and 0 beyond."""

from typing import NamedTuple

import triton
import triton.language as tl

from mmops.backends.cuda._pooling.tiles import Maps, Tile, pixel_offset
from mmops.backends.cuda._runtime.arithmetic import load_widened
from mmops.backends.cuda._runtime.sums import add_to


class Taps(NamedTuple):
    """The two pixels around a position along one axis, and the weight of `high`."""

    low: tl.tensor
    high: tl.tensor
    fraction: tl.tensor
    inside: tl.tensor


@triton.jit
def taps_at(at: tl.tensor, wanted: tl.tensor, length: tl.int32) -> Taps:
    inside = wanted & (at >= -1) & (at <= length)
    clamped = tl.minimum(tl.where(inside & (at >= 0), at, 0.0), length - 1)
    low = clamped.to(tl.int32)
    return Taps(low, tl.minimum(low + 1, length - 1), clamped - low, inside)


@triton.jit
def corner_values(input: tl.tensor, y: Taps, x: Taps, tile: Tile, maps: Maps) -> tl.tuple:
    """Load the four pixels around each sample, row by row."""
    origin, mask = input + tile.origin, tile.mask & (y.inside & x.inside)
    return (
        load_widened(origin + pixel_offset(y.low, x.low, maps), mask),
        load_widened(origin + pixel_offset(y.low, x.high, maps), mask),
        load_widened(origin + pixel_offset(y.high, x.low, maps), mask),
        load_widened(origin + pixel_offset(y.high, x.high, maps), mask),
    )


@triton.jit
def add_sample(total: tl.tensor, input: tl.tensor, y: Taps, x: Taps, tile: Tile, maps: Maps) -> tl.tensor:
    corners = corner_values(input, y, x, tile, maps)
    down, right = y.fraction.to(total.dtype), x.fraction.to(total.dtype)
    up, left = 1 - down, 1 - right
    total = tl.fma(corners[0], up * left, total)
    total = tl.fma(corners[1], up * right, total)
    total = tl.fma(corners[2], down * left, total)
    return tl.fma(corners[3], down * right, total)


@triton.jit
def tap_weights(taps: Taps) -> tl.tuple:
    return tl.where(taps.inside, 1 - taps.fraction, 0.0), tl.where(taps.inside, taps.fraction, 0.0)


@triton.jit
def merged_weights(taps: Taps, following: Taps, carried: tl.tuple) -> tl.tuple:
    """Return the weights to use now, which of them are due, and those to carry on to the next sample.

    A pixel's weight is carried as long as the next sample has that pixel too.
    """
    low, high = tap_weights(taps)
    low, high = low + carried[0], high + carried[1]
    same = following.inside & (following.low == taps.low)
    adjacent = following.inside & (following.low == taps.high)
    due = taps.inside & ~same, taps.inside & ~(same | adjacent)
    now = tl.where(due[0], low, 0.0), tl.where(due[1], high, 0.0)
    return now, due, (tl.where(same, low, tl.where(adjacent, high, 0.0)), tl.where(same, high, 0.0))


@triton.jit
def add_due(
    total: tl.tensor,
    input: tl.tensor,
    y: Taps,
    x: Taps,
    weights: tl.tuple,
    due: tl.tuple,
    tile: Tile,
    maps: Maps,
) -> tl.tensor:
    """Add those of the four pixels that are due. `weights` and `due` are merged ones, of y and of x."""
    for row in tl.static_range(2):
        for column in tl.static_range(2):
            at = tile.origin + pixel_offset(y.high if row else y.low, x.high if column else x.low, maps)
            value = load_widened(input + at, tile.mask & (due[0][row] & due[1][column]))
            total = tl.fma(value, (weights[0][row] * weights[1][column]).to(total.dtype), total)
    return total


@triton.jit
def spread(
    sums: tl.tuple,
    gradient: tl.tensor,
    y: Taps,
    x: Taps,
    y_weights: tl.tuple,
    x_weights: tl.tuple,
    tile: Tile,
    maps: Maps,
) -> None:
    """Add `gradient` to the four pixels around each sample. A pixel of no weight costs no atomic."""
    for row in tl.static_range(2):
        for column in tl.static_range(2):
            weight = (y_weights[row] * x_weights[column]).to(gradient.dtype)
            at = tile.origin + pixel_offset(y.high if row else y.low, x.high if column else x.low, maps)
            add_to(sums, at, gradient * weight, tile.mask & (weight != 0))
