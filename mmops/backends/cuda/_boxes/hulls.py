"""Convex hulls by gift wrapping, in float64. A thread wraps one set, and keeps its hull in two integers.

The walk goes right along the bottom and then left along the top, and takes no point twice. So it closes
however its slopes round. A set is a tuple: a pointer to nine points, and one to any further points.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmops.backends.cuda._runtime.arithmetic import is_finite
from mmops.backends.cuda._runtime.launch import NO_SPILLS, blocks, kernel
from mmops.backends.cuda._runtime.tile_sizes import TILE_SIZES

POINTS = tl.constexpr(9)
# Corners that turn from x toward y, filled up with the first; the bounds x1, y1, x2, y2; and twice the area,
# which is NaN if a point is not finite.
FIELDS = tl.constexpr(23)
BOUNDS, AREA = tl.constexpr(18), tl.constexpr(22)


def prepare(pointsets: Tensor) -> Tensor:
    """Return a float64 row of `FIELDS` for each point set."""
    count, (block, _, warps) = pointsets.shape[0], TILE_SIZES["convex_hulls"]
    shapes = pointsets.new_empty((count, FIELDS.value), dtype=torch.float64)
    _prepare[blocks(count, block)](shapes, pointsets, count, block, num_warps=warps, **NO_SPILLS)
    return shapes


@kernel
def _prepare(shapes: tl.tensor, pointsets: tl.tensor, count: tl.int64, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    own = pointsets + tl.minimum(row, count - 1) * (2 * POINTS)
    points, shape, real = (own, own), shapes + row * FIELDS, row < count
    start, following, _, area = wrap(points, POINTS)
    x1, y1 = load_point(points, start, POINTS)
    x2, y2, point = x1, y1, start
    for corner in range(POINTS):
        x, y = load_point(points, point, POINTS)
        tl.store(shape + 2 * corner, x, real)
        tl.store(shape + 2 * corner + 1, y, real)
        y1, x2, y2 = tl.minimum(y1, y), tl.maximum(x2, x), tl.maximum(y2, y)
        point = tl.where((corner > 0) & (point == start), start, linked(following, point))
    fields = x1, y1, x2, y2, area
    for field in tl.static_range(5):
        tl.store(shape + BOUNDS + field, fields[field], real)


@triton.jit
def load_point(points: tl.tuple, point: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    if COUNT == POINTS:
        x, y = (
            tl.load(points[0] + 2 * point).to(tl.float64),
            tl.load(points[0] + 2 * point + 1).to(tl.float64),
        )
    else:
        own, further = (
            points[0] + 2 * tl.minimum(point, POINTS - 1),
            points[1] + 2 * tl.maximum(point - POINTS, 0),
        )
        x = tl.where(point < POINTS, tl.load(own).to(tl.float64), tl.load(further))
        y = tl.where(point < POINTS, tl.load(own + 1).to(tl.float64), tl.load(further + 1))
    return x, y


@triton.jit
def linked(links: tl.tensor, point: tl.tensor) -> tl.tensor:
    """Return a point's neighbour on the hull. A point that is no corner is its own."""
    return ((links >> (4 * point).to(tl.int64)) & 15).to(tl.int32) ^ point


@triton.jit
def _link(point: tl.tensor, neighbour: tl.tensor) -> tl.tensor:
    return (point ^ neighbour).to(tl.int64) << (4 * point).to(tl.int64)


@triton.jit
def wrap(points: tl.tuple, COUNT: tl.constexpr) -> tl.tuple:
    """Return the first corner, links to the following corners and to the preceding ones, and twice the area.

    Of equal points, the first is the corner. The area is NaN if a point is not finite.
    """
    start = tl.zeros(points[0].shape, tl.int32)
    start_x, start_y = load_point(points, start, COUNT)
    last_x, last_y, finite = start_x, start_y, start == 0
    for point in range(COUNT):
        x, y = load_point(points, point, COUNT)
        lower = (x < start_x) | ((x == start_x) & (y < start_y))
        higher = (x > last_x) | ((x == last_x) & (y > last_y))
        start_x, start_y = tl.where(lower, x, start_x), tl.where(lower, y, start_y)
        last_x, last_y = tl.where(higher, x, last_x), tl.where(higher, y, last_y)
        start, finite = tl.where(lower, point, start), finite & is_finite(x) & is_finite(y)

    zero = tl.zeros(start.shape, tl.float64)
    here, here_x, here_y, direction, area = start, start_x, start_y, zero + 1, zero
    taken, following, preceding = start * 0, start.to(tl.int64) * 0, start.to(tl.int64) * 0
    for _ in range(COUNT):
        direction = tl.where((here_x == last_x) & (here_y == last_y), -1.0, direction)
        best, least_slope, furthest = start, zero + float("inf"), zero
        for point in range(COUNT):
            x, y = load_point(points, point, COUNT)
            dx, dy = (x - here_x) * direction, (y - here_y) * direction
            slope, reach = tl.where(dx > 0, dy / dx, float("inf")), dx + tl.abs(dy)
            ahead = ((dx > 0) | ((dx == 0) & (dy > 0))) & ((taken >> point) & 1 == 0)
            wins = ahead & ((slope < least_slope) | ((slope == least_slope) & (reach > furthest)))
            least_slope, furthest = tl.where(wins, slope, least_slope), tl.where(wins, reach, furthest)
            best = tl.where(wins, point, best)
        # Links of a set that is not finite could lead past its points.
        best = tl.where(finite, best, start)
        next_x, next_y = load_point(points, best, COUNT)
        area += (here_x - start_x) * (next_y - start_y) - (here_y - start_y) * (next_x - start_x)
        following, preceding = following | _link(here, best), preceding | _link(best, here)
        here, here_x, here_y, taken = best, next_x, next_y, taken | (1 << best)
    return start, following, preceding, tl.where(finite, tl.where(area > 0, area, 0.0), float("nan"))
