"""Voxelization. After a stable sort by cell, a voxel is a run of points that starts with its first."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmops.backends.cuda import backend
from mmops.backends.cuda._points.groups import key_dtype
from mmops.backends.cuda._runtime.arithmetic import divided
from mmops.backends.cuda._runtime.launch import blocks, kernel
from mmops.backends.cuda._runtime.tile_sizes import TILE_SIZES

_DTYPES = (torch.float32, torch.float64)


@backend.kernel("dynamic_voxelization", dtypes=_DTYPES)
def dynamic_voxelization(points: Tensor, *grid: Sequence[float]) -> Tensor:
    return _located(points.new_empty((len(points), 3), dtype=torch.int32), points, *grid)


@backend.kernel("voxelization", dtypes=_DTYPES)
def voxelization(
    points: Tensor,
    voxel_size: Sequence[float],
    origin: Sequence[float],
    grid_size: Sequence[int],
    max_points: int,
    max_voxels: int,
) -> tuple[Tensor, Tensor, Tensor]:
    count, columns = points.shape
    keys = points.new_empty(count, dtype=key_dtype(math.prod(grid_size)))
    keys, order = _located(keys, points, voxel_size, origin, grid_size).sort(stable=True)
    starts, (block, _, warps) = torch.empty_like(order), TILE_SIZES["voxel_keys"]
    _mark_starts[blocks(count, block)](starts, keys, order, count, block, num_warps=warps)
    starts = starts[starts >= 0][:max_voxels]

    voxels = points.new_empty((len(starts), max_points, columns))
    coors, counts = (points.new_empty(shape, dtype=torch.int32) for shape in ((len(starts), 3), len(starts)))
    if slots := len(starts) * max_points:
        block, width, warps = TILE_SIZES["voxel_fill"]
        tensors, sizes = (
            (voxels, coors, counts, points, keys, order, starts),
            (slots, max_points, count, columns),
        )
        _fill[blocks(slots, block)](*tensors, *sizes, *grid_size[:2], block, width, num_warps=warps)
    return voxels, coors, counts


def _located(result: Tensor, points: Tensor, *grid: Sequence[float]) -> Tensor:
    """Fill `result` with each point's z, y, x; or, if it has one axis, with the number of its cell."""
    (block, _, warps), numbers = TILE_SIZES["voxel_keys"], [each for triple in grid for each in triple]
    _locate[blocks(len(points), block)](
        result, points, *points.shape, *numbers, result.dim() == 1, block, num_warps=warps
    )
    return result


@triton.jit
def _cell_along(position: tl.tensor, size: tl.float64, low: tl.float64, cells: tl.int32) -> tl.tuple:
    """Return the cell along one axis, and whether it is in the grid."""
    steps = divided(position.to(tl.float32) - tl.full((), low, tl.float32), tl.full((), size, tl.float32))
    inside = (steps >= 0) & (steps < cells)
    return tl.where(inside, steps, 0.0).to(tl.int32), inside


@kernel
def _locate(
    result: tl.tensor,
    points: tl.tensor,
    count: tl.int64,
    columns: tl.int32,
    size_x: tl.float64,
    size_y: tl.float64,
    size_z: tl.float64,
    low_x: tl.float64,
    low_y: tl.float64,
    low_z: tl.float64,
    cells_x: tl.int32,
    cells_y: tl.int32,
    cells_z: tl.int32,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    point = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row, real = points + point * columns, point < count
    x, has_x = _cell_along(tl.load(row, real, other=0.0), size_x, low_x, cells_x)
    y, has_y = _cell_along(tl.load(row + 1, real, other=0.0), size_y, low_y, cells_y)
    z, has_z = _cell_along(tl.load(row + 2, real, other=0.0), size_z, low_z, cells_z)
    inside = has_x & has_y & has_z
    if KEYS:
        tl.store(result + point, tl.where(inside, (z.to(tl.int64) * cells_y + y) * cells_x + x, -1), real)
    else:
        tl.store(result + point * 3, tl.where(inside, z, -1), real)
        tl.store(result + point * 3 + 1, tl.where(inside, y, -1), real)
        tl.store(result + point * 3 + 2, tl.where(inside, x, -1), real)


@kernel
def _mark_starts(
    starts: tl.tensor, keys: tl.tensor, order: tl.tensor, count: tl.int64, BLOCK: tl.constexpr
) -> None:
    """Give each voxel's first point the place where its run starts, and every other point -1."""
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    real = place < count
    is_first = tl.load(keys + place, real, other=-1) != tl.load(
        keys + place - 1, real & (place > 0), other=-1
    )
    tl.store(starts + tl.load(order + place, real, other=0), tl.where(is_first, place, -1), real)


@kernel
def _fill(
    voxels: tl.tensor,
    coors: tl.tensor,
    counts: tl.tensor,
    points: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    slots: tl.int64,
    max_points: tl.int32,
    count: tl.int64,
    columns: tl.int32,
    cells_x: tl.int32,
    cells_y: tl.int32,
    SLOTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    slot = tl.program_id(0).to(tl.int64) * SLOTS + tl.arange(0, SLOTS)
    real, voxel, rank = slot < slots, slot // max_points, slot % max_points
    start = tl.load(starts + voxel, real, other=0)
    key, place = tl.load(keys + start), start + rank
    filled = tl.load(keys + place, real & (place < count), other=-2) == key
    has_next = (rank + 1 < max_points) & (
        tl.load(keys + place + 1, filled & (place + 1 < count), other=-2) == key
    )
    # A voxel's last point describes it.
    is_last = filled & ~has_next
    tl.store(counts + voxel, rank + 1, is_last)
    tl.store(coors + voxel * 3, key // cells_x // cells_y, is_last)
    tl.store(coors + voxel * 3 + 1, key // cells_x % cells_y, is_last)
    tl.store(coors + voxel * 3 + 2, key % cells_x, is_last)

    source = points + tl.load(order + place, filled, other=0)[:, None] * columns
    first = 0
    while first < columns:
        column = first + tl.arange(0, COLUMNS)[None, :]
        value = tl.load(source + column, filled[:, None] & (column < columns), other=0.0)
        tl.store(voxels + slot[:, None] * columns + column, value, real[:, None] & (column < columns))
        first += COLUMNS
