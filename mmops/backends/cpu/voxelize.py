"""Voxelization. A hash table numbers the occupied cells, so memory does not grow with the grid."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._points.grouping import integers, numbered
from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import WIDE_DTYPES, Array, as_array, empty, flat
from mmops.backends.cpu._runtime.processor import HAS_WIDE_REGISTERS
from mmops.backends.cpu._runtime.scratch import alike, clear, indices
from mmops.backends.cpu._runtime.threads import run_parts, run_tasks, take, thread_count
from mmops.backends.cpu._simd import LANES, load_first, prefetch, store_first

_POINTS_PER_TASK, _BATCH = 4096, 256
_WORK_PER_POINT = 30
_RUN_BITS = 6
_RUN = 1 << _RUN_BITS  # Voxels.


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
    keys = integers(len(rows), np.int32 if math.prod(grid_size) < 2**31 else np.int64)
    work = len(rows) * _WORK_PER_POINT
    run_parts(_find_keys, thread_count(work), len(rows), keys, rows, grid)
    groups, firsts = numbered(keys, max_voxels)

    voxels = empty((len(firsts), max_points, rows.shape[1]), points.dtype)
    coors, counts = empty((len(firsts), 3), torch.int32), empty((len(firsts),), torch.int32)
    arrays = flat(voxels), as_array(coors), flat(counts), rows, groups, firsts
    threads = thread_count(work + voxels.numel())
    run_tasks(_fill, threads, *arrays, grid, max_points, threads)
    return voxels, coors, counts


@step
def _steps(point: Array, grid: Grid, axis: int) -> np.float32:
    return (np.float32(point[axis]) - np.float32(grid.origin[axis])) / np.float32(grid.voxel_size[axis])


@step
def _cell_of(point: Array, grid: Grid) -> tuple[np.int32, np.int32, np.int32]:
    """Return z, y, x, or three -1s."""
    x, y, z = _steps(point, grid, 0), _steps(point, grid, 1), _steps(point, grid, 2)
    inside = (x >= 0) & (y >= 0) & (z >= 0) & (x < grid.size[0]) & (y < grid.size[1]) & (z < grid.size[2])
    outside = np.float32(-1)
    return (
        np.int32(z if inside else outside),
        np.int32(y if inside else outside),
        np.int32(x if inside else outside),
    )


@kernel
def _find_cells(queue: Array, coors: Array, points: Array, grid: Grid) -> None:
    start = take(queue) * _POINTS_PER_TASK
    while start < len(points):
        cells, part = coors[start:], points[start : start + _POINTS_PER_TASK]
        for at in range(len(part)):
            cells[at, 0], cells[at, 1], cells[at, 2] = _cell_of(part[at], grid)
        start = take(queue) * _POINTS_PER_TASK


@kernel
def _find_keys(begin: int, end: int, keys: Array, points: Array, grid: Grid) -> None:
    """Number the cells row by row. A point outside gets a negative key."""
    columns, number = alike(points, 3 * _BATCH), keys.dtype.type
    for start in range(begin, end, _BATCH):
        numbers, part = keys[start:], points[start : min(start + _BATCH, end)]
        for at in range(len(part)):  # From columns, the next loop compiles to vectors.
            columns[at], columns[_BATCH + at], columns[2 * _BATCH + at] = (
                part[at, 0],
                part[at, 1],
                part[at, 2],
            )
        for at in range(len(part)):
            z, y, x = _cell_of((columns[at], columns[_BATCH + at], columns[2 * _BATCH + at]), grid)
            numbers[at] = number((z * grid.size[1] + y) * grid.size[0] + x)


@kernel
def _fill(
    queue: Array,
    voxels: Array,
    coors: Array,
    counts: Array,
    points: Array,
    groups: Array,
    firsts: Array,
    grid: Grid,
    room: int,
    tasks: int,
) -> None:
    """A task picks out the points of its voxels, and puts each straight into its place.

    The voxels that appear first hold most points, so runs of them are dealt in turn. A run is cleared when
    its first point comes, which then finds it in the cache.
    """
    size, own, places = room * points.shape[1], indices(_BATCH), indices(_BATCH)
    owners, task = indices((len(firsts) >> _RUN_BITS) + 2), take(queue)
    for run in range(len(owners)):
        owners[run] = (run - 1) % tasks if run else -1  # The first stands for no voxel.
    while task < tasks:
        fresh = task * _RUN
        for start in range(0, len(groups), _BATCH):
            while fresh < len(firsts) and firsts[fresh] < start + _BATCH:
                clear(voxels[fresh * size : (fresh + _RUN) * size])
                for at in range(fresh, min(fresh + _RUN, len(firsts))):
                    coors[at, 0], coors[at, 1], coors[at, 2] = _cell_of(points[np.uintp(firsts[at])], grid)
                    counts[at] = 0
                fresh += tasks * _RUN
            count = 0
            for point in range(start, min(start + _BATCH, len(groups))):
                own[np.uintp(count)] = point
                count += owners[np.uintp((groups[np.uintp(point)] >> _RUN_BITS) + 1)] == task
            _place(voxels, counts, points, groups, own[:count], places, room)
        task = take(queue)


@step
def _place(
    voxels: Array, counts: Array, points: Array, groups: Array, own: Array, places: Array, room: int
) -> None:
    """Append the `own` points to their voxels, while those have room."""
    columns, kept = points.shape[1], 0
    for at in range(len(own)):
        prefetch(counts, groups[np.uintp(own[at])])
    for at in range(len(own)):
        voxel = np.uintp(groups[np.uintp(own[at])])
        slot = counts[voxel]
        place = (int(voxel) * room + slot) * columns
        prefetch(voxels, place)
        own[np.uintp(kept)], places[np.uintp(kept)] = own[at], place
        counts[voxel], kept = slot + (slot < room), kept + (slot < room)
    if HAS_WIDE_REGISTERS:
        for column in range(0, columns, LANES):
            for at in range(kept):
                values = load_first(points[np.uintp(own[at])], column, columns - column)
                store_first(voxels, places[at] + column, values, columns - column)
        return
    for at in range(kept):
        source, target = points[np.uintp(own[at])], voxels[np.uintp(places[at]) :]
        target[0], target[1], target[2] = source[0], source[1], source[2]
        for column in range(3, columns):
            target[column] = source[column]
