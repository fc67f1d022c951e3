"""The overlap of rotated boxes and of quadrilaterals, 16 pairs at a time, in float64.

One box of a pair is mapped to the unit square, or as two triangles to the unit triangle, and the other's
outline is clamped to that. No crossing is ever classified, so there is no branch, and shared sides and
corners are not special.

Boxes are prepared once, as `(shapes, bounds)`. `shapes` has `FIELDS` values a box: its area, then cx, cy,
w, h, cos, sin, or four corners in an order whose first diagonal lies inside. `bounds` is four rows: x1, y1,
x2, y2. A box of no area touches nothing. One that is not finite has a NaN area and touches everything.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import Array
from mmops.backends.cpu._runtime.threads import run_tasks, take, thread_count
from mmops.backends.cpu._simd.vectors import LANES, fma, is_nan, load, maximum, minimum, splat, store, where

FIELDS = 9
EPSILON = float(np.finfo(np.float64).eps)
# The scratch of `overlaps` holds a vector for each field of both boxes, then an outline's x and y.
_SECOND, _OUTLINE = FIELDS * LANES, 2 * FIELDS * LANES
SCRATCH = _OUTLINE + 8 * LANES
# In multiply-adds of a pooling kernel.
WORK_PER_BOX = 300
_BOXES_PER_TASK = 512


def prepare(boxes: Array, columns: int, clockwise: bool) -> tuple[Array, Array]:
    """Take flat rows of 5 or 8 `columns`."""
    count = len(boxes) // columns
    shapes, bounds = np.empty(FIELDS * count), np.empty(4 * count)
    threads = thread_count(WORK_PER_BOX * count)
    run_tasks(_prepare, threads, shapes, bounds, boxes, columns, 1.0 if clockwise else -1.0)
    return shapes, bounds


@kernel
def _prepare(
    queue: Array, shapes: Array, bounds: Array, boxes: Array, columns: int, direction: float
) -> None:
    count = len(bounds) // 4
    first = take(queue) * _BOXES_PER_TASK
    while first < count:
        for box in range(first, min(first + _BOXES_PER_TASK, count)):
            at, poison = FIELDS * box + 1, 0.0
            for column in range(FIELDS - 1):
                shapes[at + column] = boxes[columns * box + column] if column < columns else 0
                poison += 0 * shapes[at + column]
            area, x1, y1, x2, y2 = _rotated(shapes, at, direction) if columns == 5 else _untangle(shapes, at)
            if poison != 0 or not area > 0:
                area, x1 = poison, math.inf if poison == 0 else -math.inf
                y1, x2, y2 = x1, -x1, -x1
            shapes[at - 1] = area
            bounds[box], bounds[count + box], bounds[2 * count + box], bounds[3 * count + box] = (
                x1,
                y1,
                x2,
                y2,
            )
        first = take(queue) * _BOXES_PER_TASK


@step
def _rotated(shapes: Array, at: int, direction: float) -> tuple[float, ...]:
    """Replace the angle by its cosine and sine. Return the area, and bounds that no rounding has shrunk."""
    cx, cy, w, h, angle = shapes[at], shapes[at + 1], shapes[at + 2], shapes[at + 3], shapes[at + 4]
    cos, sin = math.cos(angle), math.sin(angle) * direction
    shapes[at + 4], shapes[at + 5] = cos, sin
    across, down = (abs(w * cos) + abs(h * sin)) / 2, (abs(w * sin) + abs(h * cos)) / 2
    across, down = across + 4 * EPSILON * (across + abs(cx)), down + 4 * EPSILON * (down + abs(cy))
    return w * h, cx - across, cy - down, cx + across, cy + down


@step
def _turn(a: Any, b: Any, c: Any) -> float:
    return (b[0] - a[0]) * (c[1] - a[1]) - (b[1] - a[1]) * (c[0] - a[0])


@step
def _untangle(shapes: Array, at: int) -> tuple[float, ...]:
    """Order the corners so that no sides cross and the first diagonal lies inside. Return as `_rotated`."""
    a, b = (shapes[at], shapes[at + 1]), (shapes[at + 2], shapes[at + 3])
    c, d = (shapes[at + 4], shapes[at + 5]), (shapes[at + 6], shapes[at + 7])
    if _turn(a, b, c) * _turn(a, c, d) < 0:
        if _turn(a, b, d) * _turn(b, c, d) >= 0:
            a, b, c, d = b, c, d, a
        elif _turn(a, b, c) * _turn(a, b, d) < 0:
            b, c = c, b
        else:
            c, d = d, c
    corners = a + b + c + d
    for column in range(8):
        shapes[at + column] = corners[column]
    x, y = (a[0], b[0], c[0], d[0]), (a[1], b[1], c[1], d[1])
    return abs(_turn(a, b, c) + _turn(a, c, d)) / 2, min(*x), min(*y), max(*x), max(*y)


@step
def bounds_of(bounds: Array, box: int) -> tuple[float, float, float, float]:
    count = len(bounds) // 4
    return bounds[box], bounds[count + box], bounds[2 * count + box], bounds[3 * count + box]


@step
def in_unit_square(first: Any, second: Any) -> tuple[Any, Any]:
    """Return x and y of the second box's corners where the first is the unit square. Both are shapes."""
    cx, cy, w, h, cos, sin = first
    x, y, half_w, half_h = second[0] - cx, second[1] - cy, 0.5 * second[2], 0.5 * second[3]
    turn_cos, turn_sin = cos * second[4] + sin * second[5], cos * second[5] - sin * second[4]
    x, y = (x * cos + y * sin) / w + 0.5, (y * cos - x * sin) / h + 0.5
    ux, uy, vx, vy = (
        half_w * turn_cos / w,
        half_w * turn_sin / h,
        half_h * turn_sin / w,
        half_h * turn_cos / h,
    )
    return (
        (x - (ux - vx), x + (ux + vx), x + (ux - vx), x - (ux + vx)),
        (y - (uy + vy), y + (uy - vy), y + (uy + vy), y - (uy - vy)),
    )


@step
def _pair(work: Array, at: int) -> tuple[Any, Any]:
    return load(work, at), load(work, at + LANES)


@step
def _shape(work: Array, at: int) -> tuple[Any, ...]:
    return _pair(work, at + LANES) + _pair(work, at + 3 * LANES) + _pair(work, at + 5 * LANES)


@step
def _outline_in_square(work: Array) -> Any:
    """Fill in the outline, and return the share of the first box that a unit of area stands for."""
    x, y = in_unit_square(_shape(work, 0), _shape(work, _SECOND))
    for corner in range(4):
        store(work, _OUTLINE + 2 * corner * LANES, x[corner])
        store(work, _OUTLINE + (2 * corner + 1) * LANES, y[corner])
    return splat(work, 1)


@step
def _outline_in_triangle(work: Array, triangle: int) -> Any:
    """As `_outline_in_square`, where one half of a quadrilateral is the unit triangle."""
    x0, y0 = _pair(work, LANES)
    (ux, uy), (vx, vy) = _pair(work, (3 + 2 * triangle) * LANES), _pair(work, (5 + 2 * triangle) * LANES)
    ux, uy, vx, vy = ux - x0, uy - y0, vx - x0, vy - y0
    scale = ux * vy - uy * vx
    for corner in range(4):
        x, y = _pair(work, _SECOND + (1 + 2 * corner) * LANES)
        x, y = x - x0, y - y0
        store(work, _OUTLINE + 2 * corner * LANES, (x * vy - y * vx) / scale)
        store(work, _OUTLINE + (2 * corner + 1) * LANES, (ux * y - uy * x) / scale)
    return _magnitude(scale) / load(work, 0)


@step
def _magnitude(value: Any) -> Any:
    return maximum(value, 0 - value)


@step
def _clamp(value: Any, top: Any) -> Any:
    """Clamp to 0..top. NaN gives 0."""
    return minimum(maximum(value, 0), top)


@step
def _clipped_area(work: Array, slope: float) -> Any:
    """Return the outline's area in `0 <= x <= 1, 0 <= y <= 1 - slope * x`: clamped y, integrated over x."""
    area = travel = splat(work, 0)
    next_x, next_y = _pair(work, _OUTLINE + 6 * LANES)
    for corner in range(4):
        x, y = next_x, next_y
        next_x, next_y = _pair(work, _OUTLINE + 2 * corner * LANES)
        left = _clamp(x, 1.0)
        width, steepness = _clamp(next_x, 1.0) - left, (next_y - y) / (next_x - x)
        # Going from the nearer end, a corner that has diverged takes no digits from the other.
        nearer = _magnitude(x) <= _magnitude(next_x)
        x, y = where(nearer, x, next_x), where(nearer, y, next_y)
        start, rise, top, drop = (
            y + (left - x) * steepness,
            width * steepness,
            1 - slope * left,
            slope * width,
        )
        # Clamped y is linear between the points where the side meets the bottom and the top.
        at_bottom, at_top = _clamp((0 - start) / rise, 1.0), _clamp((top - start) / (rise + drop), 1.0)
        cuts = splat(work, 0), minimum(at_bottom, at_top), maximum(at_bottom, at_top), splat(work, 1)
        mean = splat(work, 0)
        for piece in range(3):
            middle = 0.5 * (cuts[piece] + cuts[piece + 1])
            mean = fma(
                cuts[piece + 1] - cuts[piece], _clamp(fma(middle, rise, start), top - middle * drop), mean
            )
        area, travel = fma(mean, width, area), travel + _magnitude(width)
    # Sides that pass above cancel only up to rounding, and boxes that are apart must give exactly 0.
    return where(_magnitude(area) > 8 * EPSILON * travel, _magnitude(area), 0)


@step
def overlaps(
    values: Array, work: Array, first: Array, second: Array, pairs: Array, count: int, columns: int, iof: bool
) -> None:
    """Set `values`, a whole vector at a time, for `count` pairs of indices into two arrays of shapes."""
    for start in range(0, count, LANES):
        for lane in range(LANES):
            pair = 2 * min(start + lane, count - 1)
            one, other = np.uint64(FIELDS * pairs[pair]), np.uint64(FIELDS * pairs[pair + 1])
            for field in range(FIELDS):  # Unsigned indices need no test for being negative.
                work[field * LANES + lane] = first[one + np.uint64(field)]
                work[_SECOND + field * LANES + lane] = second[other + np.uint64(field)]
        share = splat(work, 0)
        for part in range(1 if columns == 5 else 2):
            weight = _outline_in_square(work) if columns == 5 else _outline_in_triangle(work, part)
            share = fma(_clipped_area(work, 0.0 if columns == 5 else 1.0), weight, share)
        area, other_area = load(work, 0), load(work, _SECOND)
        share = share if iof else share / (1 + other_area / area - share)
        share = where(minimum(area, other_area) > 0, _clamp(share, 1.0), 0)
        store(values, start, where(is_nan(area + other_area), math.nan, share))
