"""Matrix products on rows that a rulebook links, read where they lie.

The sums of a block, six rows of one vector, stay in registers. Lists of pairs are padded to whole blocks
with their last pair, whose copies store what it stores.
"""

from __future__ import annotations

import numpy as np

from mmops.backends.cpu._runtime.jit import step
from mmops.backends.cpu._runtime.memory import Array
from mmops.backends.cpu._simd import LANES, Vector, fma, load, splat, store
from mmops.backends.cpu._sparse.pairs import Pairs, Sizes, fetch_row

BLOCK = 6


@step
def _six(array: Array, at: int) -> tuple[int, ...]:
    start = array[at : at + BLOCK]
    return start[0], start[1], start[2], start[3], start[4], start[5]


@step
def _add_outer(
    sums: tuple[Vector, ...], factors: Array, places: tuple[int, ...], at: int, vector: Vector
) -> tuple[Vector, ...]:
    """Add `factors[places[i] + at] * vector` to each sum."""
    return (
        fma(factors[np.uintp(places[0] + at)], vector, sums[0]),
        fma(factors[np.uintp(places[1] + at)], vector, sums[1]),
        fma(factors[np.uintp(places[2] + at)], vector, sums[2]),
        fma(factors[np.uintp(places[3] + at)], vector, sums[3]),
        fma(factors[np.uintp(places[4] + at)], vector, sums[4]),
        fma(factors[np.uintp(places[5] + at)], vector, sums[5]),
    )


@step
def _add_to(array: Array, places: tuple[int, ...], at: int, sums: tuple[Vector, ...]) -> None:
    """Add each sum at `places[i] + at`. All are loaded first, so a repeated place is added to once."""
    totals = (
        load(array, places[0] + at) + sums[0],
        load(array, places[1] + at) + sums[1],
        load(array, places[2] + at) + sums[2],
        load(array, places[3] + at) + sums[3],
        load(array, places[4] + at) + sums[4],
        load(array, places[5] + at) + sums[5],
    )
    store(array, places[0] + at, totals[0])
    store(array, places[1] + at, totals[1])
    store(array, places[2] + at, totals[2])
    store(array, places[3] + at, totals[3])
    store(array, places[4] + at, totals[4])
    store(array, places[5] + at, totals[5])


@step
def add_products(output: Array, features: Array, panels: Array, pairs: Pairs, count: int, s: Sizes) -> None:
    """Add each pair's input row, times one tap's weight, to its output row.

    `panels` is that weight as `(width / LANES, depth, LANES)`. `pairs` needs room for `BLOCK` more.
    """
    zero = splat(output, 0)
    for spare in range(count, count + BLOCK if count else 0):
        pairs.inputs[spare], pairs.outputs[spare] = pairs.inputs[count - 1], pairs.outputs[count - 1]
    for pair in range(0, count, BLOCK):
        inputs = _six(pairs.inputs, pair)
        for ahead in range(pair + 2 * BLOCK, min(pair + 3 * BLOCK, count)):  # Into the first cache.
            fetch_row(features, pairs.inputs[np.uintp(ahead)], s)
        for column in range(0, s.width, LANES):
            sums = (zero, zero, zero, zero, zero, zero)
            for channel in range(s.depth):
                weights = load(panels, column * s.depth + channel * LANES)
                sums = _add_outer(sums, features, inputs, channel, weights)
            _add_to(output, _six(pairs.outputs, pair), column, sums)


@step
def _add_channels(
    grad_weight: Array, features: Array, grad_output: Array, pairs: Pairs, top: int, is_short: bool, s: Sizes
) -> None:
    """Sum six rows of the gradient from `top` on, or four if `is_short`. The last stands in for any more."""
    zero, last = splat(grad_weight, 0), min(top + (3 if is_short else 5), s.depth - 1)
    c = top, min(top + 1, last), min(top + 2, last), min(top + 3, last), min(top + 4, last), last
    rows = c[0] * s.width, c[1] * s.width, c[2] * s.width, c[3] * s.width, c[4] * s.width, c[5] * s.width
    for column in range(0, s.width, LANES):
        sums = (zero, zero, zero, zero, zero, zero)
        for pair in range(len(pairs.inputs)):
            upstream = load(grad_output, pairs.outputs[pair] + column)
            sums = _add_outer(sums, features, c, pairs.inputs[pair], upstream)
        if is_short:  # The compiler then drops the two sums that nothing reads.
            sums = (sums[0], sums[1], sums[2], sums[3], sums[3], sums[3])
        _add_to(grad_weight, rows, column, sums)


@step
def add_outer_products(
    grad_weight: Array, features: Array, grad_output: Array, pairs: Pairs, s: Sizes
) -> None:
    """Add to one tap's `(depth, width)` gradient the outer product of each pair's two rows.

    Blocks of six channels and then of four cover any power of two exactly.
    """
    top = 0
    while s.depth - top > 8 or 4 < s.depth - top <= BLOCK:
        _add_channels(grad_weight, features, grad_output, pairs, top, False, s)
        top += BLOCK
    for rest in range(top, s.depth, 4):
        _add_channels(grad_weight, features, grad_output, pairs, rest, True, s)
