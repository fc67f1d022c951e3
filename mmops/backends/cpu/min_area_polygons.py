"""The smallest rectangle has a side along one of the hull's. Each is tried, for 16 point sets at a time."""

from __future__ import annotations

import math

import numpy as np
from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._boxes.clipping import absolute, load_two
from mmops.backends.cpu._boxes.hulls import PAIR, POINTS, WORK_PER_SET, gather_sets, store_two, wrap
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import Array, flat
from mmops.backends.cpu._runtime.scratch import doubles
from mmops.backends.cpu._runtime.threads import run_tasks, take, thread_count
from mmops.backends.cpu._simd import LANES, Vector, maximum, minimum, splat, where

_SETS_PER_TASK = 256
# An angle costs this share of the area, which is more than rounding does, so that it decides ties.
_ANGLE_COST = 2.0**-30


@backend.kernel("min_area_polygons", dtypes=memory.WIDE_DTYPES)
def min_area_polygons(pointsets: Tensor) -> Tensor:
    count = pointsets.shape[0]
    result = memory.empty([count, 8], pointsets.dtype)
    run_tasks(_enclose, thread_count(2 * WORK_PER_SET * count), flat(result), flat(pointsets))
    return result


@step
def _tilt_of_side(corners: Array, side: int) -> Vector:
    """The axis u is (1 - tilt, tilt): the side, turned by right angles into the first quadrant."""
    (x, y), (next_x, next_y) = load_two(corners, side * PAIR), load_two(corners, (side + 1) % POINTS * PAIR)
    dx, dy = next_x - x, next_y - y
    rise = where(dx * dy > 0, dy, dx)
    tilt = absolute(rise) / (absolute(dx) + absolute(dy))
    return where(tilt < 1, tilt, 0)


@step
def _span(spokes: Array, along_x: Vector, along_y: Vector) -> tuple[Vector, Vector]:
    low = high = splat(spokes, 0)
    for point in range(1, POINTS):
        x, y = load_two(spokes, point * PAIR)
        position = x * along_x + y * along_y
        low, high = minimum(position, low), maximum(position, high)
    return low, high


@step
def _extent(spokes: Array, tilt: Vector) -> tuple[Vector, ...]:
    """Return the least and the greatest u, then v, of points whose first is the origin."""
    return _span(spokes, 1 - tilt, tilt) + _span(spokes, 0 - tilt, 1 - tilt)


@step
def _best_tilt(corners: Array, spokes: Array) -> Vector:
    best, least_cost = splat(corners, 0), splat(corners, math.inf)
    for side in range(POINTS):
        tilt = _tilt_of_side(corners, side)
        min_u, max_u, min_v, max_v = _extent(spokes, tilt)
        norm = (1 - tilt) * (1 - tilt) + tilt * tilt
        cost = (max_u - min_u) * (max_v - min_v) / norm * (1 + _ANGLE_COST * tilt)
        best, least_cost = where(cost < least_cost, tilt, best), minimum(cost, least_cost)
    return best


@kernel
def _enclose(queue: Array, result: Array, pointsets: Array) -> None:
    points, spokes, corners = doubles(POINTS * PAIR), doubles(POINTS * PAIR), doubles(POINTS * PAIR)
    count, task = len(result) // 8, take(queue) * _SETS_PER_TASK
    while task < count:
        for first in range(task, min(task + _SETS_PER_TASK, count), LANES):
            poison = gather_sets(points, pointsets, first)
            origin_x, origin_y = load_two(points, 0)
            for point in range(1, POINTS):
                x, y = load_two(points, point * PAIR)
                store_two(spokes, point * PAIR, x - origin_x, y - origin_y)
            wrap(corners, points)
            tilt = _best_tilt(corners, spokes)
            min_u, max_u, min_v, max_v = _extent(spokes, tilt)
            level, norm = 1 - tilt, (1 - tilt) * (1 - tilt) + tilt * tilt + poison
            for corner in range(4):
                u, v = min_u if 0 < corner < 3 else max_u, min_v if corner < 2 else max_v
                x, y = (u * level - v * tilt) / norm, (u * tilt + v * level) / norm
                store_two(corners, corner * PAIR, x + origin_x, y + origin_y)
            for lane in range(min(count - first, LANES)):
                for column in range(8):
                    result[np.uint64(8 * (first + lane) + column)] = corners[np.uint64(column * LANES + lane)]
        task = take(queue) * _SETS_PER_TASK
