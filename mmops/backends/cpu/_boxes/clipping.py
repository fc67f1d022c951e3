"""The overlap of rotated boxes and of quadrilaterals, 16 pairs at a time, in float64.

The first polygon of a pair is mapped to the unit square, or as two triangles to the unit triangle, and the
second's outline is clamped to that. No crossing is ever classified, so there is no branch, and shared sides
and corners are not special.
"""

from __future__ import annotations

import math

import numpy as np

from mmops.backends.cpu._boxes.polygons import EPSILON, FIELDS, Rectangle
from mmops.backends.cpu._runtime.jit import step
from mmops.backends.cpu._runtime.memory import Array
from mmops.backends.cpu._simd import LANES, Vector, fma, is_nan, load, maximum, minimum, splat, store, where

# `work` holds a vector for each field of the first polygons and of the second, then x and y of the outline.
# The second may be a hull: an area and up to nine corners.
FIRST, SECOND = 0, FIELDS * LANES
_OUTLINE = SECOND + 19 * LANES
WORK_SIZE = _OUTLINE + 18 * LANES


@step
def overlaps(
    values: Array, work: Array, first: Array, second: Array, pairs: Array, count: int, columns: int, iof: bool
) -> None:
    """Put the IoU, or the IoF, of `count` pairs in `values`, which is padded to whole vectors.

    `pairs` alternates indices into `first` and `second`, the `shapes` of boxes that had so many `columns`.
    `work` is `WORK_SIZE` float64.
    """
    for start in range(0, count, LANES):
        for lane in range(LANES):
            pair = 2 * min(start + lane, count - 1)
            one, other = np.uint64(FIELDS * pairs[pair]), np.uint64(FIELDS * pairs[pair + 1])
            for field in range(FIELDS):  # Unsigned indices need no test for being negative.
                work[field * LANES + lane] = first[one + np.uint64(field)]
                work[SECOND + field * LANES + lane] = second[other + np.uint64(field)]
        covered = splat(work, 0)  # As a fraction of the first polygon.
        for part in range(1 if columns == 5 else 2):
            weight = _outline_in_square(work) if columns == 5 else _outline_in_triangle(work, part, 4)
            covered = fma(_clipped_area(work, 0.0 if columns == 5 else 1.0, 4), weight, covered)
        area, other_area = load(work, FIRST), load(work, SECOND)
        ratio = covered if iof else covered / (1 + other_area / area - covered)
        ratio = where(minimum(area, other_area) > 0, _clamp(ratio, 1.0), 0)
        store(values, start, where(is_nan(area + other_area), math.nan, ratio))


@step
def shared_with_hulls(work: Array) -> Vector:
    """Return the areas that the quadrilaterals at `FIRST` share with the hulls at `SECOND`."""
    covered = splat(work, 0)
    for part in range(2):
        weight = _outline_in_triangle(work, part, 9)
        covered = fma(_clipped_area(work, 1.0, 9), weight, covered)
    return minimum(_clamp(covered, 1.0) * load(work, FIRST), load(work, SECOND))


@step
def in_unit_square(first: Rectangle, second: Rectangle) -> tuple[tuple[Vector, ...], tuple[Vector, ...]]:
    """Return x and y of the second rectangle's corners, where the first is the unit square."""
    cx, cy, w, h, cos, sin = first
    x, y, half_w, half_h = second.cx - cx, second.cy - cy, 0.5 * second.w, 0.5 * second.h
    turn_cos, turn_sin = cos * second.cos + sin * second.sin, cos * second.sin - sin * second.cos
    x, y = (x * cos + y * sin) / w + 0.5, (y * cos - x * sin) / h + 0.5
    ux, uy = half_w * turn_cos / w, half_w * turn_sin / h
    vx, vy = half_h * turn_sin / w, half_h * turn_cos / h
    return (
        (x - (ux - vx), x + (ux + vx), x + (ux - vx), x - (ux + vx)),
        (y - (uy + vy), y + (uy - vy), y + (uy + vy), y - (uy - vy)),
    )


@step
def load_two(work: Array, at: int) -> tuple[Vector, Vector]:
    return load(work, at), load(work, at + LANES)


@step
def _load_rectangles(work: Array, at: int) -> Rectangle:
    (cx, cy), (w, h) = load_two(work, at + LANES), load_two(work, at + 3 * LANES)
    cos, sin = load_two(work, at + 5 * LANES)
    return Rectangle(cx, cy, w, h, cos, sin)


@step
def _outline_in_square(work: Array) -> Vector:
    """Fill in the outline, and return the fraction of the first polygon that a unit of area stands for."""
    xs, ys = in_unit_square(_load_rectangles(work, FIRST), _load_rectangles(work, SECOND))
    for corner in range(4):
        store(work, _OUTLINE + 2 * corner * LANES, xs[corner])
        store(work, _OUTLINE + (2 * corner + 1) * LANES, ys[corner])
    return splat(work, 1)


@step
def _outline_in_triangle(work: Array, triangle: int, corners: int) -> Vector:
    """As `_outline_in_square`, where one half of a quadrilateral is the unit triangle."""
    x0, y0 = load_two(work, LANES)
    ux, uy = load_two(work, (3 + 2 * triangle) * LANES)
    vx, vy = load_two(work, (5 + 2 * triangle) * LANES)
    ux, uy, vx, vy = ux - x0, uy - y0, vx - x0, vy - y0
    determinant = ux * vy - uy * vx
    for corner in range(corners):
        x, y = load_two(work, SECOND + (1 + 2 * corner) * LANES)
        x, y = x - x0, y - y0
        store(work, _OUTLINE + 2 * corner * LANES, (x * vy - y * vx) / determinant)
        store(work, _OUTLINE + (2 * corner + 1) * LANES, (ux * y - uy * x) / determinant)
    return absolute(determinant) / load(work, FIRST)


@step
def absolute(value: Vector) -> Vector:
    return maximum(value, 0 - value)


@step
def _clamp(value: Vector, top: Vector | float) -> Vector:
    """Clamp to 0..top. NaN gives 0."""
    return minimum(maximum(value, 0), top)


@step
def _clipped_area(work: Array, slope: float, corners: int) -> Vector:
    """Return the outline's area in `0 <= x <= 1, 0 <= y <= 1 - slope * x`: clamped y, integrated over x."""
    area = total_width = splat(work, 0)
    next_x, next_y = load_two(work, _OUTLINE + 2 * (corners - 1) * LANES)
    for corner in range(corners):
        x, y = next_x, next_y
        next_x, next_y = load_two(work, _OUTLINE + 2 * corner * LANES)
        left = _clamp(x, 1.0)
        width, steepness = _clamp(next_x, 1.0) - left, (next_y - y) / (next_x - x)
        # Going from the nearer end, a corner that has diverged takes no digits from the other.
        nearer = absolute(x) <= absolute(next_x)
        x, y = where(nearer, x, next_x), where(nearer, y, next_y)
        # Over that width, the side goes up from `start` by `rise`, and the region's top down by `drop`.
        start, rise = y + (left - x) * steepness, width * steepness
        top, drop = 1 - slope * left, slope * width
        # Clamped y is linear between the points where the side meets the bottom and the top.
        at_bottom, at_top = _clamp((0 - start) / rise, 1.0), _clamp((top - start) / (rise + drop), 1.0)
        cuts = splat(work, 0), minimum(at_bottom, at_top), maximum(at_bottom, at_top), splat(work, 1)
        mean = splat(work, 0)
        for piece in range(3):
            middle = 0.5 * (cuts[piece] + cuts[piece + 1])
            height = _clamp(fma(middle, rise, start), top - middle * drop)
            mean = fma(cuts[piece + 1] - cuts[piece], height, mean)
        area, total_width = fma(mean, width, area), total_width + absolute(width)
    # Sides that pass above cancel only up to rounding, and boxes that are apart must give exactly 0.
    return where(absolute(area) > 8 * EPSILON * total_width, absolute(area), 0)
