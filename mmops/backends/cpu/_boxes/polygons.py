"""Rotated boxes and quadrilaterals, prepared once, in float64, for `clipping` to measure their overlaps."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import Array
from mmops.backends.cpu._runtime.threads import run_tasks, take, thread_count
from mmops.backends.cpu._simd import LANES, Vector, lane_bits, load_first, lowest_bit

FIELDS = 9
EPSILON = float(np.finfo(np.float64).eps)
# In multiply-adds, as `thread_count` takes it.
WORK_PER_BOX = 300
_BOXES_PER_TASK = 512


class Polygons(NamedTuple):
    """A polygon of no area touches nothing. One that is not finite has a NaN area and touches everything."""

    # `FIELDS` values each: the area, then a `Rectangle`, or four corners whose first diagonal lies inside.
    shapes: Array
    # A row for each field of `Bounds`.
    bounds: Array


class Rectangle(NamedTuple):
    """A rotated box, or 16 of them."""

    cx: float | Vector
    cy: float | Vector
    w: float | Vector
    h: float | Vector
    cos: float | Vector
    sin: float | Vector


class Bounds(NamedTuple):
    """The axis-aligned box around a polygon."""

    x1: float
    y1: float
    x2: float
    y2: float


class _Point(NamedTuple):
    x: float
    y: float


def prepare(boxes: Array, columns: int, clockwise: bool) -> Polygons:
    """Take flat rows of 5 `columns` (cx, cy, w, h, angle) or of 8 (four corners)."""
    count = len(boxes) // columns
    shapes, bounds = np.empty(FIELDS * count), np.empty(4 * count)
    threads = thread_count(WORK_PER_BOX * count)
    run_tasks(_prepare, threads, shapes, bounds, boxes, columns, 1.0 if clockwise else -1.0)
    return Polygons(shapes, bounds)


@step
def bounds_of(bounds: Array, box: int) -> Bounds:
    count = len(bounds) // 4
    return Bounds(bounds[box], bounds[count + box], bounds[2 * count + box], bounds[3 * count + box])


@step
def rectangle_of(shapes: Array, box: int) -> Rectangle:
    at = FIELDS * box + 1
    return Rectangle(
        shapes[at], shapes[at + 1], shapes[at + 2], shapes[at + 3], shapes[at + 4], shapes[at + 5]
    )


@step
def queue_touching(
    pairs: Array, count: int, row: int, box: Bounds, bounds: Array, left: int, right: int
) -> int:
    """Append the pairs of a row with those columns whose bounds touch `box`, and return the new count."""
    columns = len(bounds) // 4
    for start in range(left, right, LANES):
        lanes = min(right - start, LANES)
        x1, y1 = load_first(bounds, start, lanes), load_first(bounds, columns + start, lanes)
        x2 = load_first(bounds, 2 * columns + start, lanes)
        y2 = load_first(bounds, 3 * columns + start, lanes)
        touching = lane_bits((x1 <= box.x2) & (y1 <= box.y2) & (x2 >= box.x1) & (y2 >= box.y1))
        touching &= (1 << lanes) - 1
        while touching:
            pairs[2 * count], pairs[2 * count + 1] = row, start + lowest_bit(touching)
            count, touching = count + 1, touching & (touching - 1)
    return count


@kernel
def _prepare(
    queue: Array, shapes: Array, bounds: Array, boxes: Array, columns: int, direction: float
) -> None:
    count = len(bounds) // 4
    first = take(queue) * _BOXES_PER_TASK
    while first < count:
        for box in range(first, min(first + _BOXES_PER_TASK, count)):
            at, nan_unless_finite = FIELDS * box + 1, 0.0
            for column in range(FIELDS - 1):
                shapes[at + column] = boxes[columns * box + column] if column < columns else 0
                nan_unless_finite += 0 * shapes[at + column]
            area, around = (
                _prepare_rectangle(shapes, at, direction) if columns == 5 else _untangle(shapes, at)
            )
            if nan_unless_finite != 0 or not area > 0:
                area, low = nan_unless_finite, math.inf if nan_unless_finite == 0 else -math.inf
                around = Bounds(low, low, -low, -low)
            shapes[at - 1] = area
            bounds[box], bounds[count + box], bounds[2 * count + box], bounds[3 * count + box] = around
        first = take(queue) * _BOXES_PER_TASK


@step
def _prepare_rectangle(shapes: Array, at: int, direction: float) -> tuple[float, Bounds]:
    """Replace the angle by its cosine and sine. Return the area, and bounds that no rounding has shrunk."""
    cx, cy, w, h, angle = shapes[at], shapes[at + 1], shapes[at + 2], shapes[at + 3], shapes[at + 4]
    cos, sin = math.cos(angle), math.sin(angle) * direction
    shapes[at + 4], shapes[at + 5] = cos, sin
    half_x, half_y = (abs(w * cos) + abs(h * sin)) / 2, (abs(w * sin) + abs(h * cos)) / 2
    half_x, half_y = half_x + 4 * EPSILON * (half_x + abs(cx)), half_y + 4 * EPSILON * (half_y + abs(cy))
    return w * h, Bounds(cx - half_x, cy - half_y, cx + half_x, cy + half_y)


@step
def _cross(a: _Point, b: _Point, c: _Point) -> float:
    """Return twice the signed area of a triangle."""
    return (b.x - a.x) * (c.y - a.y) - (b.y - a.y) * (c.x - a.x)


@step
def _untangle(shapes: Array, at: int) -> tuple[float, Bounds]:
    """Order the corners so that no sides cross and the first diagonal lies inside. Return area and bounds."""
    a, b = _Point(shapes[at], shapes[at + 1]), _Point(shapes[at + 2], shapes[at + 3])
    c, d = _Point(shapes[at + 4], shapes[at + 5]), _Point(shapes[at + 6], shapes[at + 7])
    if _cross(a, b, c) * _cross(a, c, d) < 0:
        if _cross(a, b, d) * _cross(b, c, d) >= 0:
            a, b, c, d = b, c, d, a
        elif _cross(a, b, c) * _cross(a, b, d) < 0:
            b, c = c, b
        else:
            c, d = d, c
    xs, ys = (a.x, b.x, c.x, d.x), (a.y, b.y, c.y, d.y)
    for corner in range(4):
        shapes[at + 2 * corner], shapes[at + 2 * corner + 1] = xs[corner], ys[corner]
    return abs(_cross(a, b, c) + _cross(a, c, d)) / 2, Bounds(min(*xs), min(*ys), max(*xs), max(*ys))
