"""The overlap of convex hulls with quadrilaterals, in float64, where all areas are doubled.

For the derivative, an area changes by what the sides that bound it sweep.
"""

import triton
import triton.language as tl
from torch import Tensor

from mmops.backends.cuda import backend
from mmops.backends.cuda._boxes import hulls, quadrilaterals
from mmops.backends.cuda._boxes.hulls import POINTS, linked, load_point, wrap
from mmops.backends.cuda._boxes.pairs import measure_pairs
from mmops.backends.cuda._boxes.polygons import clamped
from mmops.backends.cuda._boxes.quadrilaterals import shared_with_triangle, spoke
from mmops.backends.cuda._runtime.launch import FLOATS, NO_SPILLS, blocks, kernel
from mmops.backends.cuda._runtime.tile_sizes import TILE_SIZES

_JOINT_POINTS = tl.constexpr(13)


@backend.kernel("convex_iou", dtypes=FLOATS)
def convex_iou(pointsets: Tensor, polygons: Tensor) -> Tensor:
    result = pointsets.new_empty((pointsets.shape[0], polygons.shape[0]))
    shapes = hulls.prepare(pointsets), quadrilaterals.prepare(polygons)
    return measure_pairs(result, *shapes, _measure, 0, result.dtype, False, "convex_iou")


@backend.kernel("convex_giou", dtypes=FLOATS)
def convex_giou(pointsets: Tensor, polygons: Tensor) -> tuple[Tensor, Tensor]:
    count, (block, _, warps) = pointsets.shape[0], TILE_SIZES["convex_giou"]
    giou, grad = pointsets.new_empty(count), pointsets.new_empty(pointsets.shape)
    shapes = hulls.prepare(pointsets), quadrilaterals.prepare(polygons)
    _differentiate[blocks(count, block)](
        giou, grad, pointsets, *shapes, count, block, num_warps=warps, **NO_SPILLS
    )
    return giou, grad


@triton.jit
def _ratio(value: tl.tensor, area: tl.tensor) -> tl.tensor:
    return tl.where(area > 0, value / area, 0.0)


@triton.jit
def _shared_area(hull: tl.tensor, quad: tl.tensor, area: tl.tensor, quad_area: tl.tensor) -> tl.tensor:
    shared = tl.zeros((area + quad_area).shape, tl.float64)
    for half in range(2):
        shared += shared_with_triangle(quad, hull, half, POINTS)
    return tl.minimum(shared, tl.minimum(area, quad_area))


@triton.jit
def _measure(
    first: tl.tensor,
    second: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    option: tl.int64,
    WORK: tl.constexpr,
    IOF: tl.constexpr,
) -> tl.tensor:
    hull, quad = first + row * hulls.FIELDS, second + column * quadrilaterals.FIELDS
    area, quad_area = tl.load(hull + hulls.AREA), tl.load(quad + quadrilaterals.AREA)
    near = (area > 0) & (quad_area > 0)
    for axis in tl.static_range(2):
        one, other = hull + hulls.BOUNDS + axis, quad + quadrilaterals.BOUNDS + axis
        near &= (tl.load(one) <= tl.load(other + 2)) & (tl.load(other) <= tl.load(one + 2))
    result = 0 * (area + quad_area)
    if tl.max(near.to(tl.int32)) > 0:
        shared = _shared_area(hull, quad, area, quad_area)
        result = tl.where(near, shared / (area + quad_area - shared), result)
    return result.to(WORK)


@triton.jit
def _depths(x: tl.tensor, y: tl.tensor, u: tl.tuple, v: tl.tuple) -> tl.tuple:
    """Measure a point against each border of the triangle that `u` and `v` span."""
    return x * v[1] - y * v[0], u[0] * y - u[1] * x, (v[0] - u[0]) * (y - u[1]) - (v[1] - u[1]) * (x - u[0])


@triton.jit
def _weight_inside(quad: tl.tensor, here: tl.tuple, there: tl.tuple) -> tl.tensor:
    """Of the share of a side that lies in the quadrilateral, return the part that falls to the end `here`."""
    x0, y0, zero = tl.load(quad), tl.load(quad + 1), tl.zeros(quad.shape, tl.float64)
    total = zero
    for half in range(2):
        u, v = spoke(quad, quad + 2 * half + 2), spoke(quad, quad + 2 * half + 4)
        turn = u[0] * v[1] - u[1] * v[0]
        starts, ends = _depths(here[0] - x0, here[1] - y0, u, v), _depths(there[0] - x0, there[1] - y0, u, v)
        enters, leaves, weight = zero, zero + 1, zero + 1
        for border in tl.static_range(3):
            start = tl.where(turn > 0, starts[border], -starts[border])
            end = tl.where(turn > 0, ends[border], -ends[border])
            meets = clamped(start / (start - end))
            enters = tl.maximum(enters, tl.where(start < 0, tl.where(end > 0, meets, 1.0), 0.0))
            leaves = tl.minimum(leaves, tl.where(end < 0, meets, 1.0))
            weight = tl.where((start == 0) & (end == 0), 0.5, weight)  # A side on a border counts half.
        length = tl.where(turn != 0, tl.maximum(leaves - enters, 0.0) * weight, 0.0)
        total += length * (1 - 0.5 * (enters + leaves))
    return total


@kernel
def _differentiate(
    giou: tl.tensor,
    grad: tl.tensor,
    pointsets: tl.tensor,
    hull_shapes: tl.tensor,
    quad_shapes: tl.tensor,
    count: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    pair = tl.minimum(row, count - 1)
    hull, quad = hull_shapes + pair * hulls.FIELDS, quad_shapes + pair * quadrilaterals.FIELDS
    points, quad_area = (pointsets + pair * (2 * POINTS), quad), tl.load(quad + quadrilaterals.AREA)
    _, following, preceding, area = wrap(points, POINTS)
    _, joint_following, joint_preceding, joint_area = wrap(points, _JOINT_POINTS)
    shared, poison = _shared_area(hull, quad, area, quad_area), 0 * joint_area
    union = area + quad_area - shared
    iou, filled = _ratio(shared, union), _ratio(union, joint_area)
    tl.store(giou + row, iou - tl.where(joint_area > 0, clamped(1 - filled), 0.0) + poison, row < count)
    by_union = _ratio(1.0, joint_area) - _ratio(iou, union)
    by_shared, by_joint = _ratio(1.0, union) - by_union, -_ratio(filled, joint_area)
    for point in range(POINTS):
        here, by_x, by_y = load_point(points, point, POINTS), poison, poison
        for way in range(2):  # The side that leaves the point, then the one that arrives.
            own = load_point(points, linked(tl.where(way == 0, following, preceding), point), POINTS)
            joint = linked(tl.where(way == 0, joint_following, joint_preceding), point)
            joint_x, joint_y = load_point(points, joint, _JOINT_POINTS)
            weight, sign = by_union + 2 * by_shared * _weight_inside(quad, here, own), 1 - 2 * way
            by_x += sign * (weight * (own[1] - here[1]) + by_joint * (joint_y - here[1]))
            by_y -= sign * (weight * (own[0] - here[0]) + by_joint * (joint_x - here[0]))
        tl.store(grad + 2 * (row * POINTS + point), by_x, row < count)
        tl.store(grad + 2 * (row * POINTS + point) + 1, by_y, row < count)
