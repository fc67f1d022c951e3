"""The outline of two boxes' overlap, by cutting the first along each side of the second, in float64.

A tile has a row for each pair, and a column for each of eight corners, sides or vertices. Every vertex lies
on two of the sides, and moves as their crossing does.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmops.backends.cuda import backend
from mmops.backends.cuda._runtime.arithmetic import is_finite
from mmops.backends.cuda._runtime.launch import FLOATS, NO_SPILLS, blocks, kernel
from mmops.backends.cuda._runtime.tile_sizes import TILE_SIZES

_NOISE = tl.constexpr(2.0**-48)


@backend.kernel("oriented_box_intersection_2d", dtypes=FLOATS)
def oriented_box_intersection_2d(corners1: Tensor, corners2: Tensor) -> tuple[Tensor, Tensor]:
    area, vertices = corners1.new_empty(corners1.shape[:2]), corners1.new_empty((*corners1.shape[:2], 9, 2))
    count, (block, _, warps) = area.numel(), TILE_SIZES["box_intersection"]
    _intersect[blocks(count, block)](
        area, vertices, corners1, corners2, count, block, num_warps=warps, **NO_SPILLS
    )
    return area, vertices


@oriented_box_intersection_2d.backward(deterministic=True)
def oriented_box_intersection_2d_backward(
    by_area: Tensor, by_vertices: Tensor, corners1: Tensor, corners2: Tensor
) -> tuple[Tensor, Tensor]:
    grads, count = (torch.empty_like(corners1), torch.empty_like(corners2)), by_area.numel()
    block, _, warps = TILE_SIZES["box_intersection"]
    _gradients[blocks(count, block)](
        *grads, by_area, by_vertices, corners1, corners2, count, block, num_warps=warps, **NO_SPILLS
    )
    return grads


@triton.jit
def _corner(boxes: tl.tuple, corner: tl.tensor) -> tl.tuple:
    """Load one of a pair's eight corners, with the first as the origin."""
    first, second, at = boxes[0], boxes[1], 2 * (corner & 3)
    x = tl.where(corner < 4, tl.load(first + at).to(tl.float64), tl.load(second + at).to(tl.float64))
    y = tl.where(corner < 4, tl.load(first + at + 1).to(tl.float64), tl.load(second + at + 1).to(tl.float64))
    return x - tl.load(first), y - tl.load(first + 1)


@triton.jit
def _end_of(side: tl.tensor) -> tl.tensor:
    return (side & 4) | ((side + 1) & 3)


@triton.jit
def _side(boxes: tl.tuple, side: tl.tensor) -> tl.tuple:
    """Return a side's start and its direction."""
    start, end = _corner(boxes, side), _corner(boxes, _end_of(side))
    return start[0], start[1], end[0] - start[0], end[1] - start[1]


@triton.jit
def _winding(boxes: tl.tuple, FIRST: tl.constexpr) -> tl.tensor:
    a, b = _corner(boxes, FIRST), _corner(boxes, FIRST + 1)
    c, d = _corner(boxes, FIRST + 2), _corner(boxes, FIRST + 3)
    turn = (c[0] - a[0]) * (d[1] - b[1]) - (c[1] - a[1]) * (d[0] - b[0])
    return (turn > 0).to(tl.int32) - (turn < 0).to(tl.int32)


@triton.jit
def _taken(values: tl.tensor, slots: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(slots[:, :, None] == tl.arange(0, 8)[None, None, :], values[:, None, :], 0), 2)


@triton.jit
def _placed(values: tl.tensor, slots: tl.tensor) -> tl.tensor:
    """Add each value to the slot named for it, if there is such a slot."""
    return tl.sum(tl.where(slots[:, None, :] == tl.arange(0, 8)[None, :, None], values[:, None, :], 0), 2)


@triton.jit
def _outline(boxes: tl.tuple) -> tl.tuple:
    """Return the vertices, the side along which each is left, their count, and 0 or NaN.

    They turn from x toward y, starting where the outline rises through their mean.
    """
    slot, own, other = tl.arange(0, 8)[None, :], _winding(boxes, 0), _winding(boxes, 4)
    x, y = _corner(boxes, slot)
    finite = tl.min((is_finite(x) & is_finite(y)).to(tl.int32), 1, keep_dims=True) > 0
    x, y = _corner(boxes, tl.where(own > 0, slot, -slot) & 3)
    sides, count = tl.where(own > 0, slot, 3 - slot) & 3, tl.where(finite & (own * other != 0), 4, 0)
    reach = tl.max(tl.maximum(tl.abs(x), tl.abs(y)), 1, keep_dims=True)
    for side in range(4, 8):
        through_x, through_y, dx, dy = _side(boxes, side)
        noise = _NOISE * (tl.abs(dy) * (reach + tl.abs(through_x)) + tl.abs(dx) * (reach + tl.abs(through_y)))
        following = tl.where(slot + 1 < count, slot + 1, 0)
        next_x, next_y = _taken(x, following), _taken(y, following)
        depth = other * (dx * (y - through_y) - dy * (x - through_x))
        next_depth = other * (dx * (next_y - through_y) - dy * (next_x - through_x))
        depth = tl.where(tl.abs(depth) > noise, depth, 0.0)
        next_depth = tl.where(tl.abs(next_depth) > noise, next_depth, 0.0)
        stays = (slot < count) & (depth >= 0)
        crosses = (slot < count) & (tl.minimum(depth, next_depth) < 0) & (tl.maximum(depth, next_depth) > 0)
        added, share = stays.to(tl.int32) + crosses.to(tl.int32), depth / (depth - next_depth)
        end = tl.cumsum(added, 1)
        kept, crossing = tl.where(stays, end - added, -1), tl.where(crosses, end - 1, -1)
        x = _placed(x, kept) + _placed(x + share * (next_x - x), crossing)
        y = _placed(y, kept) + _placed(y + share * (next_y - y), crossing)
        onward = _placed(tl.where((depth > 0) | (next_depth >= 0), sides, side), kept)
        sides = onward + _placed(tl.where(depth < 0, sides, side), crossing)
        count = tl.minimum(tl.sum(added, 1, keep_dims=True), 8)
    count = tl.where(count > 2, count, 0)
    total, before = tl.sum(y, 1, keep_dims=True), _taken(y, tl.where(slot > 0, slot, count) - 1)
    rises = (slot < count) & (y * count >= total) & (before * count < total)
    order = slot + (tl.min(tl.where(rises, slot, 8), 1, keep_dims=True) & 7)
    order = tl.where(slot < count, tl.where(order < count, order, order - count), -1)
    return (
        _taken(x, order),
        _taken(y, order),
        _taken(sides, order),
        count,
        tl.where(finite, 0.0, float("nan")),
    )


@kernel
def _intersect(
    areas: tl.tensor,
    vertices: tl.tensor,
    corners1: tl.tensor,
    corners2: tl.tensor,
    pairs: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    row, slot = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, 8)[None, :]
    boxes = corners1 + 8 * tl.minimum(row, pairs - 1), corners2 + 8 * tl.minimum(row, pairs - 1)
    x, y, _, count, poison = _outline(boxes)
    following = tl.where(slot + 1 < count, slot + 1, 0)
    here, onward = (x, y), (_taken(x, following), _taken(y, following))
    first = (
        tl.sum(tl.where(slot == 0, x, 0), 1, keep_dims=True),
        tl.sum(tl.where(slot == 0, y, 0), 1, keep_dims=True),
    )
    fan = (here[0] - first[0]) * (onward[1] - first[1]) - (here[1] - first[1]) * (onward[0] - first[0])
    tl.store(areas + row, tl.maximum(0.5 * tl.sum(fan, 1, keep_dims=True), 0.0) + poison, row < pairs)
    for axis in tl.static_range(2):
        at, origin = vertices + 18 * row + axis, tl.load(boxes[0] + axis)
        tl.store(at, tl.where(count > 0, first[axis] + origin, poison), row < pairs)
        tl.store(at + 2 + 2 * slot, tl.where(slot < count, onward[axis] + origin, poison), row < pairs)


@triton.jit
def _pushed(line: tl.tuple, side: tl.tensor, x: tl.tensor, y: tl.tensor, force: tl.tensor) -> tl.tuple:
    """Share forces across sides, at points of them, between their corners. A side of -1 is left out."""
    start_x, start_y, dx, dy = line
    at_end = force * ((x - start_x) * dx + (y - start_y) * dy) / (dx * dx + dy * dy)
    end = tl.where(side < 0, -1, _end_of(side))
    by_x = _placed((at_end - force) * dy, side) - _placed(at_end * dy, end)
    return by_x, _placed((force - at_end) * dx, side) + _placed(at_end * dx, end)


@kernel
def _gradients(
    grad1: tl.tensor,
    grad2: tl.tensor,
    by_area: tl.tensor,
    by_vertices: tl.tensor,
    corners1: tl.tensor,
    corners2: tl.tensor,
    pairs: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    row, slot = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, 8)[None, :]
    pair = tl.minimum(row, pairs - 1)
    boxes, upstream = (corners1 + 8 * pair, corners2 + 8 * pair), by_vertices + 18 * pair
    x, y, leaving, count, poison = _outline(boxes)
    before, after = tl.where(slot > 0, slot, count) - 1, tl.where(slot + 1 < count, slot + 1, 0)
    half, again = 0.5 * tl.load(by_area + pair).to(tl.float64), upstream + 2 * count
    by_x = half * (_taken(y, after) - _taken(y, before)) + tl.load(upstream + 2 * slot)
    by_y = half * (_taken(x, before) - _taken(x, after)) + tl.load(upstream + 2 * slot + 1)
    by_x, by_y = (
        by_x + tl.where(slot == 0, tl.load(again), 0),
        by_y + tl.where(slot == 0, tl.load(again + 1), 0),
    )
    arriving = _taken(leaving, before)
    e, f = _side(boxes, arriving), _side(boxes, leaving)
    turn = e[2] * f[3] - e[3] * f[2]
    moves = (slot < count) & (turn != 0)
    one = _pushed(e, tl.where(moves, arriving, -1), x, y, (by_x * f[2] + by_y * f[3]) / turn)
    other = _pushed(f, tl.where(moves, leaving, -1), x, y, -(by_x * e[2] + by_y * e[3]) / turn)
    for axis in tl.static_range(2):
        at, grad = 8 * row + 2 * (slot & 3) + axis, one[axis] + other[axis] + poison
        tl.store(grad1 + at, grad, (row < pairs) & (slot < 4))
        tl.store(grad2 + at, grad, (row < pairs) & (slot >= 4))
