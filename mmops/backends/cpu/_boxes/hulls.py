"""Convex hulls of 16 point sets at a time, by gift wrapping, in float64 and with no branch.

The walk goes right along the bottom and then left along the top, so it never circles, however its slopes
round. Points and corners are a vector of x and one of y for each.
"""

from __future__ import annotations

import math

import numpy as np

from mmops.backends.cpu._boxes.clipping import absolute, load_two
from mmops.backends.cpu._runtime.jit import step
from mmops.backends.cpu._runtime.memory import Array
from mmops.backends.cpu._simd import LANES, Vector, load, maximum, minimum, splat, store, where

POINTS = 9
PAIR = 2 * LANES
# In multiply-adds, as `thread_count` takes it.
WORK_PER_SET = 1500


@step
def gather_sets(points: Array, pointsets: Array, first: int) -> Vector:
    """Load the rows from `first` on, repeating the last. Return 0, or NaN for a set that is not finite."""
    for lane in range(LANES):
        at = np.uint64(min(2 * POINTS * (first + lane), len(pointsets) - 2 * POINTS))
        for column in range(2 * POINTS):
            points[np.uint64(column * LANES + lane)] = pointsets[at + np.uint64(column)]
    poison = splat(points, 0)
    for column in range(2 * POINTS):
        poison += 0 * load(points, column * LANES)
    return poison


@step
def store_two(points: Array, at: int, x: Vector, y: Vector) -> None:
    store(points, at, x)
    store(points, at + LANES, y)


@step
def _ends(points: Array, count: int) -> tuple[Vector, Vector, Vector, Vector]:
    """Return the lowest of the leftmost points, and the highest of the rightmost."""
    left = right = load(points, 0)
    for point in range(1, count):
        x = load(points, point * PAIR)
        left, right = minimum(x, left), maximum(x, right)
    bottom, top = splat(points, math.inf), splat(points, -math.inf)
    for point in range(count):
        x, y = load_two(points, point * PAIR)
        bottom, top = (
            minimum(where(x == left, y, math.inf), bottom),
            maximum(where(x == right, y, -math.inf), top),
        )
    return left, bottom, right, top


@step
def _area(corners: Array, count: int) -> Vector:
    (start_x, start_y), area = load_two(corners, 0), splat(corners, 0)
    for corner in range(2, count):
        (x, y), (next_x, next_y) = load_two(corners, (corner - 1) * PAIR), load_two(corners, corner * PAIR)
        area += (x - start_x) * (next_y - start_y) - (y - start_y) * (next_x - start_x)
    return maximum(0.5 * area, 0)


@step
def wrap(corners: Array, points: Array) -> Vector:
    """Find the hulls of nine points, and return their areas.

    The nine corners turn from x toward y, and the first is repeated to fill them up. A point on a side may be
    among them. Only a flat hull, on which both ways take the same points, can run out of corners.
    """
    start_x, start_y, last_x, last_y = _ends(points, POINTS)
    here_x, here_y, direction = start_x, start_y, splat(points, 1)
    store_two(corners, 0, start_x, start_y)
    for corner in range(1, POINTS):
        direction = where(here_x == last_x, where(here_y == last_y, -1, direction), direction)
        # With no point further along x, an upright side ends the way.
        next_x, next_y = where(direction > 0, last_x, start_x), where(direction > 0, last_y, start_y)
        least_slope = splat(points, math.inf)
        for point in range(POINTS):
            x, y = load_two(points, point * PAIR)
            slope = where((x - here_x) * direction > 0, (y - here_y) / (x - here_x), math.inf)
            next_x, next_y = where(slope < least_slope, x, next_x), where(slope < least_slope, y, next_y)
            least_slope = minimum(slope, least_slope)
        here_x, here_y = next_x, next_y
        store_two(corners, corner * PAIR, here_x, here_y)
    return _area(corners, POINTS)


@step
def wrap_with_owners(corners: Array, owners: Array, points: Array, count: int) -> Vector:
    """As `wrap`, for `count` points, which are spoiled. It is slower, and takes no point on a side or twice.

    `owners` gets which point each corner is: of equal points, the first.
    """
    (start_x, start_y, last_x, last_y), start = _ends(points, count), splat(points, 0)
    for point in range(count - 1, -1, -1):
        x, y = load_two(points, point * PAIR)
        start = where((x == start_x) & (y == start_y), point, start)
    store_two(corners, 0, start_x, start_y)
    store(owners, 0, start)
    here_x, here_y, taken, direction = start_x, start_y, splat(points, -1), splat(points, 1)
    for corner in range(1, count):
        direction = where((here_x == last_x) & (here_y == last_y), -1, direction)
        next_x, next_y, owner = start_x, start_y, start
        least_slope, furthest = splat(points, math.inf), splat(points, 0)
        for point in range(count):
            x, y = load_two(points, point * PAIR)
            x = where(taken == point, math.nan, x)
            store(points, point * PAIR, x)
            dx, dy = (x - here_x) * direction, (y - here_y) * direction
            slope, reach = where(dx > 0, dy / dx, math.inf), dx + absolute(dy)
            ahead = (dx > 0) | ((dx == 0) & (dy > 0))
            wins = ahead & ((slope < least_slope) | ((slope == least_slope) & (reach > furthest)))
            least_slope, furthest = where(wins, slope, least_slope), where(wins, reach, furthest)
            next_x, next_y, owner = where(wins, x, next_x), where(wins, y, next_y), where(wins, point, owner)
        here_x, here_y, taken = next_x, next_y, owner
        store_two(corners, corner * PAIR, here_x, here_y)
        store(owners, corner * LANES, owner)
    return _area(corners, count)
