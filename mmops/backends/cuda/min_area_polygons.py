"""The smallest rectangle has a side along one of the hull's. A thread tries each, for one point set."""

import triton
import triton.language as tl
from torch import Tensor

from mmops.backends.cuda import backend
from mmops.backends.cuda._boxes.hulls import POINTS, linked, load_point, wrap
from mmops.backends.cuda._runtime.launch import FLOATS, NO_SPILLS, blocks, kernel
from mmops.backends.cuda._runtime.tile_sizes import TILE_SIZES

# An angle costs this share of the area, which is more than rounding does, so that it decides ties.
_ANGLE_COST = tl.constexpr(2.0**-30)


@backend.kernel("min_area_polygons", dtypes=FLOATS)
def min_area_polygons(pointsets: Tensor) -> Tensor:
    count, (block, _, warps) = pointsets.shape[0], TILE_SIZES["convex_hulls"]
    result = pointsets.new_empty((count, 8))
    _enclose[blocks(count, block)](result, pointsets, count, block, num_warps=warps, **NO_SPILLS)
    return result


@triton.jit
def _extent(points: tl.tuple, origin: tl.tuple, tilt: tl.tensor) -> tl.tuple:
    """Return the least and the greatest u, then v. The first point is the origin."""
    zero = tl.zeros(tilt.shape, tl.float64)
    min_u, max_u, min_v, max_v = zero, zero, zero, zero
    for point in range(1, POINTS):
        x, y = load_point(points, point, POINTS)
        x, y = x - origin[0], y - origin[1]
        u, v = x * (1 - tilt) + y * tilt, y * (1 - tilt) - x * tilt
        min_u, max_u = tl.minimum(min_u, u), tl.maximum(max_u, u)
        min_v, max_v = tl.minimum(min_v, v), tl.maximum(max_v, v)
    return min_u, max_u, min_v, max_v


@kernel
def _enclose(result: tl.tensor, pointsets: tl.tensor, count: tl.int64, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    own = pointsets + tl.minimum(row, count - 1) * (2 * POINTS)
    points = own, own
    _, following, _, area = wrap(points, POINTS)
    origin, best = load_point(points, 0, POINTS), tl.zeros((BLOCK,), tl.float64)
    least_cost = best + float("inf")
    for point in range(POINTS):
        x, y = load_point(points, point, POINTS)
        next_x, next_y = load_point(points, linked(following, point), POINTS)
        dx, dy = next_x - x, next_y - y
        # The axis u is (1 - tilt, tilt): the side, turned by right angles into the first quadrant.
        tilt = tl.abs(tl.where((dx > 0) == (dy > 0), dy, dx)) / (tl.abs(dx) + tl.abs(dy))
        tilt = tl.where(tilt < 1, tilt, 0.0)
        min_u, max_u, min_v, max_v = _extent(points, origin, tilt)
        cost = (max_u - min_u) * (max_v - min_v) / ((1 - tilt) * (1 - tilt) + tilt * tilt)
        cost *= 1 + _ANGLE_COST * tilt
        best, least_cost = tl.where(cost < least_cost, tilt, best), tl.minimum(cost, least_cost)
    min_u, max_u, min_v, max_v = _extent(points, origin, best)
    us, vs, level = (max_u, min_u, min_u, max_u), (min_v, min_v, max_v, max_v), 1 - best
    norm = tl.where(area == area, level * level + best * best, area)
    for corner in tl.static_range(4):
        at = result + 8 * row + 2 * corner
        tl.store(at, (us[corner] * level - vs[corner] * best) / norm + origin[0], row < count)
        tl.store(at + 1, (us[corner] * best + vs[corner] * level) / norm + origin[1], row < count)
