"""The outline of two boxes' overlap, by cutting the first along each side of the second, in float64.

Every vertex lies on two of the eight sides, and moves as their crossing does.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._boxes.polygons import EPSILON
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import Array, flat
from mmops.backends.cpu._runtime.scratch import clear, doubles, indices
from mmops.backends.cpu._runtime.threads import run_tasks, take, thread_count

_PAIRS_PER_TASK = 256
_WORK_PER_PAIR = 3000
# A cut reads one half of an outline's arrays and writes the other. Only the first eight vertices count.
_HALF = 16


@backend.kernel("oriented_box_intersection_2d", dtypes=memory.WIDE_DTYPES)
def oriented_box_intersection_2d(corners1: Tensor, corners2: Tensor) -> tuple[Tensor, Tensor]:
    shape = corners1.shape[:2]
    area, vertices = memory.empty(shape, corners1.dtype), memory.empty([*shape, 9, 2], corners1.dtype)
    threads = thread_count(_WORK_PER_PAIR * area.numel())
    run_tasks(_intersect, threads, flat(area), flat(vertices), flat(corners1), flat(corners2))
    return area, vertices


@oriented_box_intersection_2d.backward(deterministic=True)
def oriented_box_intersection_2d_backward(
    by_area: Tensor, by_vertices: Tensor, corners1: Tensor, corners2: Tensor
) -> tuple[Tensor, Tensor]:
    grad1, grad2 = torch.empty_like(corners1), torch.empty_like(corners2)
    arrays = map(flat, (grad1, grad2, by_area, by_vertices, corners1, corners2))
    run_tasks(_gradients, thread_count(_WORK_PER_PAIR * by_area.numel()), *arrays)
    return grad1, grad2


class _Outline(NamedTuple):
    """Vertices that turn from x toward y, and the side along which each is left."""

    x: Array
    y: Array
    sides: Array


@step
def _load_pair(corners: Array, corners1: Array, corners2: Array, pair: int) -> bool:
    """Load eight corners, from the first as the origin. Tell whether they are finite."""
    poison = 0.0
    for at in range(8):
        corners[at], corners[8 + at] = corners1[8 * pair + at], corners2[8 * pair + at]
    for at in range(15, -1, -1):
        corners[at] -= corners[at & 1]
        poison += 0 * corners[at]
    return poison == 0


@step
def _end_of(side: int) -> int:
    return (side & 4) | ((side + 1) & 3)


@step
def _direction(corners: Array, side: int) -> tuple[float, float]:
    end = _end_of(side)
    return corners[2 * end] - corners[2 * side], corners[2 * end + 1] - corners[2 * side + 1]


@step
def _winding(box: Array) -> int:
    turn = (box[4] - box[0]) * (box[7] - box[3]) - (box[5] - box[1]) * (box[6] - box[2])
    return (turn > 0) - (turn < 0)


@step
def _clip(outline: _Outline, depths: Array, corners: Array) -> int:
    """Put the overlap's vertices in the first half of `outline`, and return how many they are."""
    (x, y, sides), own, other, reach = outline, _winding(corners), _winding(corners[8:]), 0.0
    for slot in range(4):
        corner = slot if own > 0 else -slot & 3
        x[slot], y[slot], sides[slot] = (
            corners[2 * corner],
            corners[2 * corner + 1],
            slot if own > 0 else 3 - slot,
        )
        reach = max(reach, max(abs(x[slot]), abs(y[slot])))
    count = 4 if own * other != 0 else 0
    for side in range(4, 8):
        (dx, dy), through_x, through_y = _direction(corners, side), corners[2 * side], corners[2 * side + 1]
        noise = 16 * EPSILON * (abs(dy) * (reach + abs(through_x)) + abs(dx) * (reach + abs(through_y)))
        source, target = _HALF * (side & 1), _HALF * (~side & 1)
        for slot in range(count):
            depth = other * (dx * (y[source + slot] - through_y) - dy * (x[source + slot] - through_x))
            depths[slot] = depth if abs(depth) > noise else 0.0
        end = target
        for slot in range(count):
            following = slot + 1 if slot + 1 < count else 0
            depth, next_depth, at, to = depths[slot], depths[following], source + slot, source + following
            if depth >= 0:
                x[end], y[end], sides[end] = x[at], y[at], sides[at] if depth > 0 or next_depth >= 0 else side
                end += 1
            if min(depth, next_depth) < 0 < max(depth, next_depth):
                share = depth / (depth - next_depth)
                x[end], y[end] = x[at] + share * (x[to] - x[at]), y[at] + share * (y[to] - y[at])
                sides[end] = sides[at] if depth < 0 else side
                end += 1
        count = min(end - target, 8)
    return count if count > 2 else 0


@step
def _least_angle(y: Array, count: int) -> int:
    """Return the vertex at which the outline rises through the mean of its vertices."""
    total = 0.0
    for slot in range(count):
        total += y[slot]
    for slot in range(count):
        if y[slot] * count >= total > y[slot - 1 if slot else count - 1] * count:
            return slot
    return 0


@kernel
def _intersect(queue: Array, areas: Array, vertices: Array, corners1: Array, corners2: Array) -> None:
    x, y, corners, depths = doubles(2 * _HALF), doubles(2 * _HALF), doubles(16), doubles(8)
    outline, first = _Outline(x, y, indices(2 * _HALF)), take(queue) * _PAIRS_PER_TASK
    while first < len(areas):
        for pair in range(first, min(first + _PAIRS_PER_TASK, len(areas))):
            finite = _load_pair(corners, corners1, corners2, pair)
            count, area = _clip(outline, depths, corners) if finite else 0, 0.0
            for at in range(18 * pair, 18 * pair + 18):
                vertices[at] = 0 if finite else math.nan
            start = slot = _least_angle(y, count)
            for at in range(18 * pair, 18 * pair + 2 * (count + (count > 0)), 2):
                vertices[at], vertices[at + 1] = (
                    x[slot] + corners1[8 * pair],
                    y[slot] + corners1[8 * pair + 1],
                )
                slot = slot + 1 if slot + 1 < count else 0
            for slot in range(count):
                to = slot + 1 if slot + 1 < count else 0
                area += (x[slot] - x[start]) * (y[to] - y[start]) - (y[slot] - y[start]) * (x[to] - x[start])
            areas[pair] = max(area / 2, 0.0) if finite else math.nan
        first = take(queue) * _PAIRS_PER_TASK


@step
def _push_side(grad: Array, corners: Array, side: int, x: float, y: float, force: float) -> None:
    """Share a force across a side, at a point of it, between its two corners."""
    (dx, dy), end = _direction(corners, side), _end_of(side)
    along = ((x - corners[2 * side]) * dx + (y - corners[2 * side + 1]) * dy) / (dx * dx + dy * dy)
    for corner, share in ((side, 1 - along), (end, along)):
        grad[2 * corner] -= force * share * dy
        grad[2 * corner + 1] += force * share * dx


@kernel
def _gradients(
    queue: Array,
    grad1: Array,
    grad2: Array,
    by_area: Array,
    by_vertices: Array,
    corners1: Array,
    corners2: Array,
) -> None:
    x, y, sides = doubles(2 * _HALF), doubles(2 * _HALF), indices(2 * _HALF)
    corners, depths, grad, first = doubles(16), doubles(8), doubles(16), take(queue) * _PAIRS_PER_TASK
    while first < len(by_area):
        for pair in range(first, min(first + _PAIRS_PER_TASK, len(by_area))):
            finite = _load_pair(corners, corners1, corners2, pair)
            count = _clip(_Outline(x, y, sides), depths, corners) if finite else 0
            start, upstream = _least_angle(y, count), by_vertices[18 * pair :]
            clear(grad)
            for slot in range(count):
                before, after = slot - 1 if slot else count - 1, slot + 1 if slot + 1 < count else 0
                place = slot - start if slot >= start else slot - start + count
                by_x = upstream[2 * place] + by_area[pair] * (y[after] - y[before]) / 2
                by_y = upstream[2 * place + 1] + by_area[pair] * (x[before] - x[after]) / 2
                if place == 0:
                    by_x, by_y = by_x + upstream[2 * count], by_y + upstream[2 * count + 1]
                (ex, ey), (fx, fy) = _direction(corners, sides[before]), _direction(corners, sides[slot])
                turn = ex * fy - ey * fx
                if turn != 0:
                    _push_side(grad, corners, sides[before], x[slot], y[slot], (by_x * fx + by_y * fy) / turn)
                    _push_side(grad, corners, sides[slot], x[slot], y[slot], -(by_x * ex + by_y * ey) / turn)
            for at in range(8):
                grad1[8 * pair + at] = grad[at] if finite else math.nan
                grad2[8 * pair + at] = grad[8 + at] if finite else math.nan
        first = take(queue) * _PAIRS_PER_TASK
