"""Weighted sums over the pixels of one bin, and their gradients.

`maps` is a flat array with a row of channels for each pixel. `taps` is an array of offsets into it and one of
weights. `spans` is two ranges of those, for rows and for columns: each pair adds its offsets and multiplies
its weights. A bin that is NaN has rows that end before they start. Indices are unsigned, which spares
Numba's test for a negative one.
"""

from __future__ import annotations

import math
from typing import Any

from numpy import uintp

from mmops.backends.cpu._runtime.jit import step
from mmops.backends.cpu._simd.blocks import add_scaled, dot, over_channels, store_block
from mmops.backends.cpu._simd.vectors import LANES, fma, load, splat, store


@over_channels
def accumulate(load_block: Any, fill: Any) -> Any:
    """Put the bin's sum at `tile[at]`."""

    @step
    def accumulate_block(channel: int, count: int, args: Any) -> None:
        tile, at, maps, origin, offsets, weights, spans = args
        sums = fill(splat(tile, 0.0 if spans[1] >= 0 else math.nan))
        for y in range(spans[0], spans[1]):
            row, weight = origin + channel + offsets[uintp(y)], weights[uintp(y)]
            for x in range(spans[2], spans[3]):
                values = load_block(maps, row + offsets[uintp(x)], count)
                sums = add_scaled(sums, values, weight * weights[uintp(x)])
        store_block(tile, at + channel, sums)

    return accumulate_block


@over_channels
def spread(load_block: Any, fill: Any) -> Any:
    """Add the gradient at `tile[at]` to the bin's pixels in `sums`, whose rows are whole vectors."""

    @step
    def spread_block(channel: int, count: int, args: Any) -> None:
        tile, at, sums, offsets, weights, spans = args
        gradient = load_block(tile, at + channel, LANES)
        for y in range(spans[0], spans[1]):
            row, weight = channel + offsets[uintp(y)], weights[uintp(y)]
            for x in range(spans[2], spans[3]):
                pixel = row + offsets[uintp(x)]
                before = load_block(sums, pixel, LANES)
                store_block(sums, pixel, add_scaled(before, gradient, weight * weights[uintp(x)]))

    return spread_block


@over_channels
def add_slopes(load_block: Any, fill: Any) -> Any:
    """Add to two vectors of `totals` the derivatives, by y and by x, of the bin's product with `tile[at]`."""

    @step
    def add_block_slopes(channel: int, count: int, args: Any) -> None:
        totals, tile, at, maps, origin, offsets, weights, slopes, spans = args
        gradient, by_y, by_x = load_block(tile, at + channel, count), load(totals, 0), load(totals, LANES)
        for y in range(spans[0], spans[1]):
            row, weight, slope = origin + channel + offsets[uintp(y)], weights[uintp(y)], slopes[uintp(y)]
            for x in range(spans[2], spans[3]):
                product = dot(load_block(maps, row + offsets[uintp(x)], count), gradient)
                by_y = fma(product, slope * weights[uintp(x)], by_y)
                by_x = fma(product, weight * slopes[uintp(x)], by_x)
        store(totals, 0, by_y)
        store(totals, LANES, by_x)

    return add_block_slopes
