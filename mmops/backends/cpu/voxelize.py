"""Voxelization. A hash table numbers the occupied cells, so memory does not grow with the grid."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._points.grouping import members_of, numbered, prefetch_row
from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import WIDE_DTYPES, Array, as_array, empty
from mmops.backends.cpu._runtime.scratch import clear
from mmops.backends.cpu._runtime.threads import run_tasks, take, thread_count

_POINTS_PER_TASK, _VOXELS_PER_TASK = 4096, 128
_WORK_PER_POINT = 30
_POINTS_AHEAD = 16


class Grid(NamedTuple):
    """Each field is x, y, z."""

    voxel_size: tuple[float, ...]
    origin: tuple[float, ...]
    size: tuple[int, ...]


def _grid(voxel_size: Sequence[float], origin: Sequence[float], grid_size: Sequence[int]) -> Grid:
    return Grid(tuple(map(float, voxel_size)), tuple(map(float, origin)), tuple(grid_size))


@backend.kernel("dynamic_voxelization", dtypes=WIDE_DTYPES)
def dynamic_voxelization(
    points: Tensor, voxel_size: Sequence[float], origin: Sequence[float], grid_size: Sequence[int]
) -> Tensor:
    coors, threads = empty((len(points), 3), torch.int32), thread_count(len(points) * _WORK_PER_POINT)
    run_tasks(_find_cells, threads, as_array(coors), as_array(points), _grid(voxel_size, origin, grid_size))
    return coors


@backend.kernel("voxelization", dtypes=WIDE_DTYPES)
def voxelization(
    points: Tensor,
    voxel_size: Sequence[float],
    origin: Sequence[float],
    grid_size: Sequence[int],
    max_points: int,
    max_voxels: int,
) -> tuple[Tensor, Tensor, Tensor]:
    rows, grid = as_array(points), _grid(voxel_size, origin, grid_size)
    keys, work = np.empty(len(rows), np.int64), len(rows) * _WORK_PER_POINT
    run_tasks(_find_keys, thread_count(work), keys, rows, grid)
    groups, sizes, _ = numbered(keys, max_voxels)
    members, starts = members_of(groups, sizes)

    voxels = empty((len(sizes), max_points, rows.shape[1]), points.dtype, kept_from=1 << 20)
    coors, counts = empty((len(sizes), 3), torch.int32), empty((len(sizes),), torch.int32)
    results = as_array(voxels), as_array(coors), as_array(counts)
    run_tasks(_fill, thread_count(work + voxels.numel()), *results, rows, members, starts, grid)
    return voxels, coors, counts


@step
def _steps(point: Array, grid: Grid, axis: int) -> np.float32:
    return (np.float32(point[axis]) - np.float32(grid.origin[axis])) / np.float32(grid.voxel_size[axis])


@step
def _cell_of(point: Array, grid: Grid) -> tuple[int, int, int]:
    """Return z, y, x, or three -1s."""
    x, y, z = _steps(point, grid, 0), _steps(point, grid, 1), _steps(point, grid, 2)
    inside = (x >= 0) & (y >= 0) & (z >= 0) & (x < grid.size[0]) & (y < grid.size[1]) & (z < grid.size[2])
    outside = np.float32(-1)
    return int(z if inside else outside), int(y if inside else outside), int(x if inside else outside)


@kernel
def _find_cells(queue: Array, coors: Array, points: Array, grid: Grid) -> None:
    start = take(queue) * _POINTS_PER_TASK
    while start < len(points):
        cells, part = coors[start:], points[start : start + _POINTS_PER_TASK]
        for at in range(len(part)):
            cells[at, 0], cells[at, 1], cells[at, 2] = _cell_of(part[at], grid)
        start = take(queue) * _POINTS_PER_TASK


@kernel
def _find_keys(queue: Array, keys: Array, points: Array, grid: Grid) -> None:
    """Number the cells row by row. A point outside gets a negative key."""
    start = take(queue) * _POINTS_PER_TASK
    while start < len(points):
        numbers, part = keys[start:], points[start : start + _POINTS_PER_TASK]
        for at in range(len(part)):
            z, y, x = _cell_of(part[at], grid)
            numbers[at] = (z * grid.size[1] + y) * grid.size[0] + x
        start = take(queue) * _POINTS_PER_TASK


@kernel
def _fill(
    queue: Array,
    voxels: Array,
    coors: Array,
    counts: Array,
    points: Array,
    members: Array,
    starts: Array,
    grid: Grid,
) -> None:
    first = take(queue) * _VOXELS_PER_TASK
    while first < len(voxels):
        for voxel in range(first, min(first + _VOXELS_PER_TASK, len(voxels))):
            start = starts[voxel]
            counts[voxel] = count = min(starts[voxel + 1] - start, voxels.shape[1])
            coors[voxel, 0], coors[voxel, 1], coors[voxel, 2] = _cell_of(points[members[start]], grid)
            clear(voxels[voxel])
            for slot in range(count):
                prefetch_row(points, members[min(start + slot + _POINTS_AHEAD, len(members) - 1)])
                source, target = points[members[start + slot]], voxels[voxel, slot]
                for column in range(len(source)):
                    target[column] = source[column]
        first = take(queue) * _VOXELS_PER_TASK
