"""The overlap of convex hulls with quadrilaterals, 16 pairs at a time.

For all pairs, only those whose bounds touch are clipped. For the derivative, an area changes by what the
sides that bound it sweep.
"""

from __future__ import annotations

import math

import numpy as np
from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._boxes.clipping import FIRST, SECOND, WORK_SIZE, load_two, shared_with_hulls
from mmops.backends.cpu._boxes.hulls import (
    PAIR,
    POINTS,
    WORK_PER_SET,
    gather_sets,
    store_two,
    wrap,
    wrap_with_owners,
)
from mmops.backends.cpu._boxes.polygons import FIELDS, Polygons, bounds_of, prepare, queue_touching
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import Array, flat
from mmops.backends.cpu._runtime.scratch import clear, doubles, indices
from mmops.backends.cpu._runtime.threads import run_tasks, take, thread_count
from mmops.backends.cpu._simd import LANES, Vector, is_nan, load, maximum, minimum, splat, store, where

_SETS_PER_TASK = 128
_PAIRS_PER_BATCH = 256
_WORK_PER_PAIR = 20
# The area, then the corners.
_HULL_FIELDS = 1 + 2 * POINTS
_JOINT_POINTS = POINTS + 4


@backend.kernel("convex_iou", dtypes=memory.WIDE_DTYPES)
def convex_iou(pointsets: Tensor, polygons: Tensor) -> Tensor:
    rows, columns = pointsets.shape[0], polygons.shape[0]
    result = memory.empty([rows, columns], pointsets.dtype)
    threads = thread_count(rows * (WORK_PER_SET + _WORK_PER_PAIR * columns))
    run_tasks(_compare, threads, flat(result), flat(pointsets), prepare(flat(polygons), 8, True))
    return result


@backend.kernel("convex_giou", dtypes=memory.WIDE_DTYPES)
def convex_giou(pointsets: Tensor, polygons: Tensor) -> tuple[Tensor, Tensor]:
    count = pointsets.shape[0]
    giou, grad = memory.empty([count], pointsets.dtype), memory.empty([count, 2 * POINTS], pointsets.dtype)
    quads, threads = prepare(flat(polygons), 8, True).shapes, thread_count(6 * WORK_PER_SET * count)
    run_tasks(_differentiate, threads, flat(giou), flat(grad), flat(pointsets), quads)
    return giou, grad


@step
def _ratio(value: Vector | float, area: Vector) -> Vector:
    return where(area > 0, value / area, 0)


@step
def _gather_quad(work: Array, lane: int, quads: Array, quad: int) -> None:
    for field in range(FIELDS):
        work[np.uint64(FIRST + field * LANES + lane)] = quads[np.uint64(FIELDS * quad + field)]


@step
def _store_bounds(bounds: Array, at: int, corners: Array, poison: Vector) -> None:
    """A hull that is not finite touches everything."""
    for axis in range(2):
        low = high = load(corners, axis * LANES)
        for corner in range(1, POINTS):
            value = load(corners, corner * PAIR + axis * LANES)
            low, high = minimum(value, low), maximum(value, high)
        store(bounds, axis * _SETS_PER_TASK + at, where(is_nan(poison), -math.inf, low))
        store(bounds, (2 + axis) * _SETS_PER_TASK + at, where(is_nan(poison), math.inf, high))


@step
def _measure(result: Array, work: Array, hulls: Array, quads: Array, pairs: Array, count: int) -> None:
    """`pairs` alternates indices of quadrilaterals and of hulls, which are columns and rows of `result`."""
    for start in range(0, count, LANES):
        for lane in range(LANES):
            pair = 2 * min(start + lane, count - 1)
            _gather_quad(work, lane, quads, pairs[pair])
            at = (pairs[pair + 1] & -LANES) * _HULL_FIELDS + (pairs[pair + 1] & (LANES - 1))
            for field in range(_HULL_FIELDS):
                work[np.uint64(SECOND + field * LANES + lane)] = hulls[np.uint64(at + field * LANES)]
        shared, both = shared_with_hulls(work), load(work, FIRST) + load(work, SECOND)
        store(work, FIRST, where(is_nan(both), math.nan, _ratio(shared, both - shared)))
        for pair in range(start, min(start + LANES, count)):
            result[pairs[2 * pair + 1] * (len(quads) // FIELDS) + pairs[2 * pair]] = work[
                FIRST + pair - start
            ]


@kernel
def _compare(queue: Array, result: Array, pointsets: Array, polygons: Polygons) -> None:
    (quads, quad_bounds), rows = polygons, len(pointsets) // (2 * POINTS)
    points, work = doubles(POINTS * PAIR), doubles(WORK_SIZE)
    hulls, bounds = doubles(_HULL_FIELDS * _SETS_PER_TASK), doubles(4 * _SETS_PER_TASK)
    pairs, columns = indices(2 * (_PAIRS_PER_BATCH + _SETS_PER_TASK)), len(quads) // FIELDS
    top = take(queue) * _SETS_PER_TASK
    while top < rows:
        height, count = min(rows - top, _SETS_PER_TASK), 0
        for row in range(0, height, LANES):
            poison, corners = gather_sets(points, pointsets, top + row), hulls[row * _HULL_FIELDS + LANES :]
            store(hulls, row * _HULL_FIELDS, wrap(corners, points) + poison)
            _store_bounds(bounds, row, corners, poison)
        stripe = result[top * columns : (top + height) * columns]
        clear(stripe)
        for column in range(columns):
            count = queue_touching(pairs, count, column, bounds_of(quad_bounds, column), bounds, 0, height)
            if count >= _PAIRS_PER_BATCH or column == columns - 1:
                _measure(stripe, work, hulls, quads, pairs, count)
                count = 0
        top = take(queue) * _SETS_PER_TASK


@step
def _weights_inside(work: Array, side: int) -> tuple[Vector, Vector]:
    """Return the share of a hull's side that lies in the quadrilateral, split between the side's two ends."""
    x0, y0 = load_two(work, FIRST + LANES)
    px, py = load_two(work, SECOND + LANES + side * PAIR)
    qx, qy = load_two(work, SECOND + LANES + (side + 1) % POINTS * PAIR)
    px, py, qx, qy = px - x0, py - y0, qx - x0, qy - y0
    zero = at_start = at_end = splat(work, 0)
    for half in range(2):
        ux, uy = load_two(work, FIRST + LANES + (half + 1) * PAIR)
        vx, vy = load_two(work, FIRST + LANES + (half + 2) * PAIR)
        ux, uy, vx, vy = ux - x0, uy - y0, vx - x0, vy - y0
        winding = where(ux * vy - uy * vx > 0, 1, where(ux * vy - uy * vx < 0, -1, zero))
        starts = px * vy - py * vx, ux * py - uy * px, (vx - ux) * (py - uy) - (vy - uy) * (px - ux)
        ends = qx * vy - qy * vx, ux * qy - uy * qx, (vx - ux) * (qy - uy) - (vy - uy) * (qx - ux)
        enters, leaves, weight = zero, zero + 1, zero + 1
        for border in range(3):
            start, end = starts[border] * winding, ends[border] * winding
            meets = minimum(maximum(start / (start - end), 0), 1)
            enters = maximum(where(start < 0, where(end > 0, meets, 1), 0), enters)
            leaves = minimum(where(end < 0, meets, 1), leaves)
            weight = where((start == 0) & (end == 0), 0.5, weight)  # A side on a border counts half.
        length, middle = maximum(leaves - enters, 0) * weight * winding * winding, 0.5 * (enters + leaves)
        at_start, at_end = at_start + length * (1 - middle), at_end + length * middle
    return at_start, at_end


@step
def _sweep(
    grad: Array, corners: Array, owners: Array, side: int, following: int, at_start: Vector, at_end: Vector
) -> None:
    """Give the points at the two ends of a side its outward normal, so weighted."""
    (x, y), (next_x, next_y) = load_two(corners, side * PAIR), load_two(corners, following * PAIR)
    start, end = load(owners, side * LANES), load(owners, following * LANES)
    for point in range(POINTS):
        weight = where(start == point, at_start, 0) + where(end == point, at_end, 0)
        by_x, by_y = load_two(grad, point * PAIR)
        store_two(grad, point * PAIR, by_x + weight * (next_y - y), by_y - weight * (next_x - x))


@kernel
def _differentiate(queue: Array, giou: Array, grad: Array, pointsets: Array, quads: Array) -> None:
    points, joint, sums = doubles(_JOINT_POINTS * PAIR), doubles(_JOINT_POINTS * PAIR), doubles(POINTS * PAIR)
    owners, joint_owners = doubles(POINTS * LANES), doubles(_JOINT_POINTS * LANES)
    work, count, task = doubles(WORK_SIZE), len(giou), take(queue) * _SETS_PER_TASK
    own = work[SECOND + LANES :]
    while task < count:
        for first in range(task, min(task + _SETS_PER_TASK, count), LANES):
            for lane in range(LANES):
                _gather_quad(work, lane, quads, min(first + lane, count - 1))
            poison = gather_sets(points, pointsets, first) + 0 * load(work, FIRST)
            store(work, SECOND, wrap_with_owners(own, owners, points, POINTS))
            gather_sets(points, pointsets, first)
            for at in range(0, 4 * PAIR, LANES):
                store(points, POINTS * PAIR + at, load(work, FIRST + LANES + at))
            joint_area, shared = (
                wrap_with_owners(joint, joint_owners, points, _JOINT_POINTS),
                shared_with_hulls(work),
            )
            union = load(work, SECOND) + load(work, FIRST) - shared
            iou, filled = _ratio(shared, union), _ratio(union, joint_area)
            by_union = _ratio(1.0, joint_area) - _ratio(iou, union)
            by_shared, by_joint = _ratio(1.0, union) - by_union, -0.5 * _ratio(filled, joint_area)
            for at in range(0, POINTS * PAIR, LANES):
                store(sums, at, poison)
            for side in range(POINTS):
                at_start, at_end = _weights_inside(work, side)
                at_start, at_end = 0.5 * by_union + by_shared * at_start, 0.5 * by_union + by_shared * at_end
                _sweep(sums, own, owners, side, (side + 1) % POINTS, at_start, at_end)
            for side in range(_JOINT_POINTS):
                _sweep(sums, joint, joint_owners, side, (side + 1) % _JOINT_POINTS, by_joint, by_joint)
            store(work, FIRST, iou - where(joint_area > 0, maximum(1 - filled, 0), 0) + poison)
            for lane in range(min(count - first, LANES)):
                giou[first + lane] = work[FIRST + lane]
                for column in range(2 * POINTS):
                    grad[2 * POINTS * (first + lane) + column] = sums[column * LANES + lane]
        task = take(queue) * _SETS_PER_TASK
