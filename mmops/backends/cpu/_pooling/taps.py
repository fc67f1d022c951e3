"""Weighted sums over the pixels of one bin, and their gradients.

A tap is an offset into NHWC maps, with a weight. A bin has some taps along y and some along x, and reads a
pixel for each pair of those: at the sum of their offsets, with the product of their weights.

Each step is called as `(channels, args)`. Indices are unsigned, which spares Numba's test for a negative one.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from numpy import uintp

from mmops.backends.cpu._runtime.jit import Step, step
from mmops.backends.cpu._runtime.memory import Array
from mmops.backends.cpu._simd import LANES, fma, load, splat, store
from mmops.backends.cpu._simd.blocks import add_scaled, dot, over_channels, store_block


class Taps(NamedTuple):
    """A bin's taps, as two ranges of the same arrays. `end_y` is -1 for a bin that is NaN."""

    offsets: Array
    weights: Array
    first_y: int
    end_y: int
    first_x: int
    end_x: int


@over_channels
def gather(load_block: Step, fill_block: Step) -> Step:
    """Put the bin's weighted sum at `tile[at]`. The offsets count from `maps[origin]`."""

    @step
    def gather_block(channel: int, remaining: int, args: tuple[Array, int, Array, int, Taps]) -> None:
        tile, at, maps, origin, (offsets, weights, first_y, end_y, first_x, end_x) = args
        sums = fill_block(splat(tile, 0.0 if end_y >= 0 else math.nan))
        for y in range(first_y, end_y):
            row, weight = origin + channel + offsets[uintp(y)], weights[uintp(y)]
            for x in range(first_x, end_x):
                values = load_block(maps, row + offsets[uintp(x)], remaining)
                sums = add_scaled(sums, values, weight * weights[uintp(x)])
        store_block(tile, at + channel, sums)

    return gather_block


@over_channels
def scatter(load_block: Step, fill_block: Step) -> Step:
    """Add the gradient at `tile[at]` to the bin's pixels in `sums`, which are padded to whole vectors."""

    @step
    def scatter_block(channel: int, remaining: int, args: tuple[Array, int, Array, Taps]) -> None:
        tile, at, sums, (offsets, weights, first_y, end_y, first_x, end_x) = args
        gradient = load_block(tile, at + channel, LANES)
        for y in range(first_y, end_y):
            row, weight = channel + offsets[uintp(y)], weights[uintp(y)]
            for x in range(first_x, end_x):
                pixel = row + offsets[uintp(x)]
                before = load_block(sums, pixel, LANES)
                store_block(sums, pixel, add_scaled(before, gradient, weight * weights[uintp(x)]))

    return scatter_block


@over_channels
def add_position_gradient(load_block: Step, fill_block: Step) -> Step:
    """Add to two vectors of `totals` the gradients of the bin's y and x, given its own at `tile[at]`.

    `slopes` has the derivative of each tap's weight by the bin's position.
    """

    @step
    def add_block(
        channel: int, remaining: int, args: tuple[Array, Array, int, Array, int, Array, Taps]
    ) -> None:
        totals, tile, at, maps, origin, slopes, (offsets, weights, first_y, end_y, first_x, end_x) = args
        gradient, by_y, by_x = load_block(tile, at + channel, remaining), load(totals, 0), load(totals, LANES)
        for y in range(first_y, end_y):
            row, weight, slope = origin + channel + offsets[uintp(y)], weights[uintp(y)], slopes[uintp(y)]
            for x in range(first_x, end_x):
                product = dot(load_block(maps, row + offsets[uintp(x)], remaining), gradient)
                by_y = fma(product, slope * weights[uintp(x)], by_y)
                by_x = fma(product, weight * slopes[uintp(x)], by_x)
        store(totals, 0, by_y)
        store(totals, LANES, by_x)

    return add_block
