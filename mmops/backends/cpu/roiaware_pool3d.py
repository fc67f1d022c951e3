"""RoI-aware pooling. The points of a box are grouped by cell, so that empty cells cost only their zeros."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._points.containment import (
    BOTTOM,
    DX,
    DY,
    DZ,
    Scene,
    find_in_cloud,
    index_clouds,
    local_offsets,
    prepare,
)
from mmops.backends.cpu._points.grouping import (
    KEYS_PER_BATCH,
    MAX,
    REDUCTIONS,
    list_members,
    number_keys,
    reduce_rows,
    table_size,
)
from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import WIDE_DTYPES, Array, as_array, empty
from mmops.backends.cpu._runtime.scratch import alike, clear, indices
from mmops.backends.cpu._runtime.threads import run_tasks, take, thread_count


class Pooling(NamedTuple):
    """A call's boxes, indexed cloud and options. A cell pools its first `limit` points."""

    scene: Scene
    indexes: Array
    out_size: tuple[int, int, int]
    limit: int
    reduction: int


@backend.kernel("roiaware_pool3d", dtypes=WIDE_DTYPES)
def roiaware_pool3d(
    rois: Tensor, points: Tensor, features: Tensor, out_size: Sequence[int], max_pts_per_voxel: int, mode: str
) -> Tensor:
    pooled = empty((len(rois), *out_size, features.shape[1]), features.dtype)
    threads = thread_count(2 * pooled.numel() + len(rois) * len(points))
    pooling = _pooling(rois, points, out_size, max_pts_per_voxel, mode)
    run_tasks(
        _pool,
        threads,
        _by_cell(pooled),
        as_array(features),
        np.empty((0, 0), as_array(features).dtype),
        pooling,
    )
    return pooled


@roiaware_pool3d.backward(deterministic=True, stand_ins=True)
def roiaware_pool3d_backward(
    grad_output: Tensor,
    rois: Tensor,
    points: Tensor,
    features: Tensor,
    out_size: Sequence[int],
    max_pts_per_voxel: int,
    mode: str,
) -> Tensor:
    """One thread, since boxes share points. It touches only the occupied cells, which are few."""
    grad_features = empty(features.shape, features.dtype).zero_()
    pooling = _pooling(rois, points, out_size, max_pts_per_voxel, mode)
    run_tasks(_pool, 1, _by_cell(grad_output), as_array(features), as_array(grad_features), pooling)
    return grad_features


def _pooling(
    rois: Tensor, points: Tensor, out_size: Sequence[int], max_pts_per_voxel: int, mode: str
) -> Pooling:
    scene, (x, y, z) = prepare(points[None], rois[None]), out_size
    return Pooling(scene, index_clouds(scene), (x, y, z), max_pts_per_voxel - 1, REDUCTIONS[mode])


def _by_cell(pooled: Tensor) -> Array:
    return as_array(pooled).reshape(len(pooled), -1, pooled.shape[-1])


@step
def _cell_along(offset: float, side: float, cells: int, like: Array) -> int:
    size = side / like.dtype.type(cells)
    return int(min(max(0.0, offset / size), cells - 1.0))  # NaN, in a box of no height, gives 0.


@step
def _cell_of(point: Array, box: Array, out_size: tuple[int, int, int]) -> int:
    (along, across), half = local_offsets(point, box), box.dtype.type(0.5)
    x = _cell_along(along + box[DX] * half, box[DX], out_size[0], box)
    y = _cell_along(across + box[DY] * half, box[DY], out_size[1], box)
    z = _cell_along(point[2] - box[BOTTOM], box[DZ], out_size[2], box)
    return (x * out_size[1] + y) * out_size[2] + z


@kernel
def _pool(queue: Array, pooled: Array, features: Array, grad_features: Array, pooling: Pooling) -> None:
    """Fill `pooled`, `(T, cells, C)`. Given rows of `grad_features`, add to those from `pooled` instead."""
    scene, (total, channels), is_forward = pooling.scene, features.shape, len(grad_features) == 0
    most = min(total, pooled.shape[1])
    # Only as much of these is touched as the fullest box needs.
    found, keys, groups, members = indices(total), indices(total), indices(total), indices(total)
    firsts, starts = indices(most + 1), indices(most + 1)
    table, slots = indices(table_size(most)), indices(KEYS_PER_BATCH)
    largest, winners = alike(features, channels), indices(channels)
    box = take(queue)
    while box < len(pooled):
        count = find_in_cloud(found, pooling.indexes, scene, 0, box, total)
        for at in range(count):
            keys[at] = _cell_of(scene.points[0, found[at]], scene.boxes[0, box], pooling.out_size)
        occupied = number_keys(groups, firsts, table, slots, keys[:count], most)
        list_members(members, starts[: occupied + 1], groups[:count])
        points = members[:count]
        for at in range(count):
            points[at] = found[points[at]]

        if is_forward:
            clear(pooled[box])
        for group in range(occupied):
            cell, start = pooled[box, keys[firsts[group]]], starts[group]
            stop = min(starts[group + 1], start + pooling.limit)
            if is_forward or pooling.reduction == MAX:
                result = cell if is_forward else largest
                reduce_rows(result, winners, features, points, start, stop, pooling.reduction)
            if not is_forward:
                _add_gradient(grad_features, cell, points[start:stop], winners, pooling.reduction)
        box = take(queue)


@step
def _add_gradient(
    grad_features: Array, grad_cell: Array, points: Array, winners: Array, reduction: int
) -> None:
    if reduction == MAX:
        for channel in range(len(grad_cell)):
            grad_features[winners[channel], channel] += grad_cell[channel]
        return
    share = grad_cell.dtype.type(1 / len(points))
    for at in range(len(points)):
        row = grad_features[points[at]]
        for channel in range(len(row)):
            row[channel] += grad_cell[channel] * share
