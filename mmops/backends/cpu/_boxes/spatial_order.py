"""Ordering boxes so that those which follow each other are close together and of like size.

It is a bucket sort along a Hilbert curve, whose grid is fitted to a sample of the centres. Boxes far off the
grid, or far larger or smaller than usual, get buckets apart. A crowded bucket is sorted again, with a grid of
its own. So outliers and far clusters cost at most another pass, and leave the order as good.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numba import types
from numba.extending import intrinsic

from mmops.backends.cpu._boxes.upright import BOX_FIELDS
from mmops.backends.cpu._runtime.jit import step
from mmops.backends.cpu._runtime.memory import Array
from mmops.backends.cpu._runtime.scratch import clear
from mmops.backends.cpu._simd.codegen import Lowering, Type, Typer

_LEVELS = 6
_SIDE = 1 << _LEVELS
_CELLS = _SIDE * _SIDE
# After the cells come three classes of width by three of height. The middle one is for boxes off the grid.
BUCKETS, _USUAL_SIZE = _CELLS + 9, 4
_SAMPLES = 64
_CROWDED = 32
_OCTAVE = 256  # A factor of two, in the units of `_log`.
_ODD_SIZE = 11 * _OCTAVE // 4  # So far from the usual.


def _hilbert_curve() -> Array:
    """Return, for each cell of the grid, its number along the curve."""
    curve = np.zeros((1, 1), np.int16)
    for _ in range(_LEVELS):
        cells = curve.size
        curve = np.block([[curve.T, curve[::-1, ::-1].T + 3 * cells], [curve + cells, curve + 2 * cells]])
    return curve.ravel()


HILBERT_CURVE = _hilbert_curve()


class Buffers(NamedTuple):
    """Int64 scratch. The first three are as long as the order, and `ends` is `BUCKETS` long."""

    buckets: Array
    copy: Array
    pending: Array  # A stack of ranges that are yet to be sorted.
    ends: Array


class _Spread(NamedTuple):
    """How a sample of boxes is spread along x or y."""

    start: float  # Of the centres.
    extent: float
    usual_size: int  # As `_log` gives it.


@intrinsic
def _log(typer: Typer, size: Type) -> Lowering:
    """Return about `_OCTAVE * log2(size)` plus a constant: the leading bits of a float64."""
    return types.int64(types.float64), lambda context, builder, signature, args: builder.ashr(
        builder.bitcast(*args, context.get_value_type(types.int64)), context.get_constant(types.int64, 44)
    )


@step
def _centre_and_size(boxes: Array, box: int, xy: int) -> tuple[float, int]:
    """Return half the centre, whose differences can't overflow, and the `_log` of a quarter of the size."""
    at = np.uintp(BOX_FIELDS * box + xy)
    low, high = 0.25 * boxes[at], 0.25 * boxes[at + np.uintp(2)]
    return low + high, _log(abs(high - low))


@step
def _spread_of(order: Array, boxes: Array, xy: int) -> _Spread:
    """The usual size is the geometric mean of those like the first, and so never lies between two kinds."""
    _, first = _centre_and_size(boxes, order[0], xy)
    least, most, total, alike, samples = math.inf, -math.inf, 0, 0, min(len(order), _SAMPLES)
    for sample in range(samples):
        centre, size = _centre_and_size(boxes, order[sample * len(order) // samples], xy)
        is_alike = abs(size - first) < _ODD_SIZE
        least, most, total, alike = (
            min(least, centre),
            max(most, centre),
            total + size * is_alike,
            alike + is_alike,
        )
    return _Spread(least, most - least, total // alike)


@step
def _size_class(size: int, spread: _Spread) -> int:
    """Return 0 for a small size, 1 for a usual one, and 2 for a large one."""
    return (size > spread.usual_size - _ODD_SIZE) + (size > spread.usual_size + _ODD_SIZE)


@step
def _cell(position: float) -> int:
    return int(min(_SIDE - 1.0, max(0.0, position)))  # NaN gives 0.


@step
def _choose_buckets(buckets: Array, order: Array, boxes: Array, curve: Array) -> int:
    """Give each box of `order` a bucket, and return how many buckets there are."""
    x, y = _spread_of(order, boxes, 0), _spread_of(order, boxes, 1)
    # Cells have the shape of the boxes, and are no more numerous.
    aspect = math.exp(min(max((x.usual_size - y.usual_size) / _OCTAVE, -30), 30) * math.log(2))
    scale_x, shift = min(_SIDE / x.extent, _SIDE / y.extent / aspect, 1e290), 0
    while _CELLS >> shift > len(order):
        shift += 2
    scale_y, cells = scale_x * aspect, _CELLS >> shift
    for at in range(len(order)):
        (cx, width), (cy, height) = (
            _centre_and_size(boxes, order[at], 0),
            _centre_and_size(boxes, order[at], 1),
        )
        column, row = (cx - x.start) * scale_x, (cy - y.start) * scale_y
        is_near = max(abs(column - _SIDE / 2), abs(row - _SIDE / 2)) < 0.6 * _SIDE
        size_class = 3 * _size_class(width, x) + _size_class(height, y)
        on_curve = curve[np.uintp(_cell(row) * _SIDE + _cell(column))] >> shift
        buckets[at] = on_curve if is_near & (size_class == _USUAL_SIZE) else cells + size_class
    return cells + 9


@step
def sort_spatially(order: Array, boxes: Array, curve: Array, buffers: Buffers) -> None:
    """Sort `order`, which indexes flat rows of `Box` that have no NaN. `curve` is `HILBERT_CURVE`."""
    buckets, copy, pending, _ = buffers
    pending[0], pending[1], top = 0, len(order), 2 * (len(order) > _CROWDED)
    while top:
        top -= 2
        first, part = pending[top], order[pending[top] : pending[top + 1]]
        ends = buffers.ends[: _choose_buckets(buckets, part, boxes, curve)]
        clear(ends)
        for at in range(len(part)):
            copy[at] = part[at]
            ends[np.uintp(buckets[at])] += 1
        start = 0
        for bucket in range(len(ends)):
            size = ends[bucket]
            if _CROWDED < size < len(part):  # Boxes that all share a bucket share their centre.
                pending[top], pending[top + 1] = first + start, first + start + size
                top += 2
            ends[bucket], start = start, start + size
        for at in range(len(part)):
            own = np.uintp(buckets[at])
            part[np.uintp(ends[own])] = copy[at]
            ends[own] += 1
