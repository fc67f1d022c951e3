"""Axis-aligned boxes, and the overlap of one with 16 others.

A packed table holds boxes ready for that: each 16 of them as five vectors, one for each field of `Box`.
"""

from __future__ import annotations

from typing import NamedTuple

from numpy import uintp

from mmops.backends.cpu._runtime.jit import step
from mmops.backends.cpu._runtime.memory import Array
from mmops.backends.cpu._simd import LANES, Real, Vector, load, maximum, minimum


class Box(NamedTuple):
    """One box, or 16 where the fields are vectors. The area is NaN if a corner is not finite."""

    x1: Real | Vector
    y1: Real | Vector
    x2: Real | Vector
    y2: Real | Vector
    area: Real | Vector


BOX_FIELDS = len(Box._fields)


@step
def make_box(x1: Real | Vector, y1: Real | Vector, x2: Real | Vector, y2: Real | Vector, offset: Real) -> Box:
    nan_unless_finite = (x1 - x1) + (y1 - y1) + (x2 - x2) + (y2 - y2)
    return Box(x1, y1, x2, y2, (x2 - x1 + offset) * (y2 - y1 + offset) + nan_unless_finite)


@step
def read_box(boxes: Array, row: int, offset: Real) -> Box:
    """Read one of flat rows of x1, y1, x2, y2."""
    x1, y1 = boxes[uintp(4 * row)], boxes[uintp(4 * row + 1)]
    return make_box(x1, y1, boxes[uintp(4 * row + 2)], boxes[uintp(4 * row + 3)], offset)


@step
def pack_box(table: Array, slot: int, box: Box) -> None:
    for field in range(BOX_FIELDS):
        table[uintp((slot & -LANES) * BOX_FIELDS + field * LANES + (slot & (LANES - 1)))] = box[field]


@step
def packed_box(table: Array, slot: int) -> Box:
    at = uintp((slot & -LANES) * BOX_FIELDS + (slot & (LANES - 1)))
    x1, y1, x2 = table[at], table[at + uintp(LANES)], table[at + uintp(2 * LANES)]
    return Box(x1, y1, x2, table[at + uintp(3 * LANES)], table[at + uintp(4 * LANES)])


@step
def packed_boxes(table: Array, slot: int) -> Box:
    """Load the 16 boxes from `slot` on, which is a multiple of 16."""
    at = slot * BOX_FIELDS
    x1, y1, x2 = load(table, at), load(table, at + LANES), load(table, at + 2 * LANES)
    return Box(x1, y1, x2, load(table, at + 3 * LANES), load(table, at + 4 * LANES))


@step
def intersection(a: Box, b: Box, offset: Real) -> Vector:
    """At least one of the two is 16 boxes."""
    width = minimum(a.x2, b.x2) - maximum(a.x1, b.x1) + offset
    height = minimum(a.y2, b.y2) - maximum(a.y1, b.y1) + offset
    return maximum(width, 0) * maximum(height, 0)


@step
def iou(a: Box, b: Box, offset: Real) -> Vector:
    shared = intersection(a, b, offset)
    return shared / (a.area + b.area - shared)
