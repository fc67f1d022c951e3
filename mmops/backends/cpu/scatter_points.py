"""Dynamic scatter. A hash table finds the distinct coordinates, and only those are sorted."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._points.grouping import (
    MAX,
    MEAN,
    REDUCTIONS,
    integers,
    members_of,
    numbered,
    prefetch_row,
    reduce_rows,
)
from mmops.backends.cpu._runtime.jit import kernel
from mmops.backends.cpu._runtime.memory import WIDE_DTYPES, Array, as_array, empty, to_tensor
from mmops.backends.cpu._runtime.scratch import clear, indices
from mmops.backends.cpu._runtime.threads import run_tasks, take, thread_count

_VOXELS_PER_TASK, _POINTS_PER_TASK = 128, 4096
_POINTS_AHEAD = 8
# A table for so few voxels is tried first, since it may fit in a cache.
_LIKELY_POINTS_PER_VOXEL = 6
_WORK_PER_ELEMENT = 8


@backend.kernel("dynamic_scatter", dtypes=WIDE_DTYPES)
def dynamic_scatter(feats: Tensor, coors: Tensor, reduce_type: str) -> tuple[Tensor, ...]:
    (count, channels), rows = feats.shape, as_array(coors)
    keys, likely = _keys_of(rows), count // _LIKELY_POINTS_PER_VOXEL
    groups, firsts = numbered(keys, likely)
    if len(firsts) == likely:
        groups, firsts = numbered(keys, count)
    order = keys.take(firsts).argsort()
    voxel_of_group = np.full(len(order) + 1, -1, np.int32)  # The last is for the dropped points' -1.
    voxel_of_group[order] = np.arange(len(order), dtype=np.int32)
    voxel_of_point = voxel_of_group.take(groups)
    members, starts = members_of(voxel_of_point, len(order))

    reduced = empty((len(order), channels), feats.dtype)
    winners = empty((len(order), channels if reduce_type == "max" else 0), torch.int32)
    arrays = as_array(reduced), as_array(winners), as_array(feats), members, starts
    run_tasks(_reduce, thread_count(feats.numel() * _WORK_PER_ELEMENT), *arrays, REDUCTIONS[reduce_type])
    voxel_coors, counts = rows.take(firsts.take(order), axis=0), np.diff(starts)
    return reduced, to_tensor(voxel_coors), to_tensor(voxel_of_point), to_tensor(counts), winners


@dynamic_scatter.backward(deterministic=True, stand_ins=True)
def dynamic_scatter_backward(
    grad_output: Tensor, feats: Tensor, coors: Tensor, reduce_type: str, saved: tuple[Tensor, ...]
) -> Tensor:
    grad_feats = empty(feats.shape, feats.dtype)
    arrays = map(as_array, (grad_feats, grad_output, *saved))
    run_tasks(
        _gather_gradient, thread_count(feats.numel() * _WORK_PER_ELEMENT), *arrays, REDUCTIONS[reduce_type]
    )
    return grad_feats


def _keys_of(coors: Array) -> Array:
    """Return integers that sort as the rows do, and are negative for a row with a negative coordinate."""
    keys = integers(len(coors), np.int64)
    if not _pack(keys, coors):
        ranks = np.unique(coors, axis=0, return_inverse=True)[1].ravel()
        keys[:] = np.where((coors < 0).any(1), -1, ranks)
    return keys


@kernel
def _pack(keys: Array, coors: Array) -> bool:
    """Lay each row's coordinates side by side in the bits of its key. Return whether they fit."""
    widths, total = indices(coors.shape[1]), 0
    for column in range(len(widths)):
        used = 0
        for at in range(len(keys)):
            used |= max(coors[at, column], 0)
        widths[column] = 0
        while used >> widths[column]:
            widths[column] += 1
        total += widths[column]
    if total > 63:
        return False
    for at in range(len(keys)):
        key = signs = 0
        for column in range(len(widths)):
            key, signs = key << widths[column] | coors[at, column], signs | coors[at, column]
        keys[at] = -1 if signs < 0 else key
    return True


@kernel
def _reduce(
    queue: Array, reduced: Array, winners: Array, feats: Array, members: Array, starts: Array, reduction: int
) -> None:
    first = take(queue) * _VOXELS_PER_TASK
    while first < len(reduced):
        for voxel in range(first, min(first + _VOXELS_PER_TASK, len(reduced))):
            reduce_rows(
                reduced[voxel], winners[voxel], feats, members, starts[voxel], starts[voxel + 1], reduction
            )
        first = take(queue) * _VOXELS_PER_TASK


@kernel
def _gather_gradient(
    queue: Array,
    grad_feats: Array,
    grad_output: Array,
    voxel_of_point: Array,
    counts: Array,
    winners: Array,
    reduction: int,
) -> None:
    first = take(queue) * _POINTS_PER_TASK
    while first < len(grad_feats):
        for point in range(first, min(first + _POINTS_PER_TASK, len(grad_feats))):
            row, voxel = grad_feats[point], voxel_of_point[point]
            if not 0 <= voxel < len(counts):
                clear(row)
                continue
            coming = max(voxel_of_point[min(point + _POINTS_AHEAD, len(grad_feats) - 1)], 0)
            prefetch_row(grad_output, coming)
            prefetch_row(winners, coming)
            gradient, won = grad_output[voxel], winners[voxel]
            if reduction == MAX:
                own, zero = np.int32(point), row.dtype.type(0)
                for channel in range(len(row)):
                    value = gradient[channel]
                    row[channel] = value if won[channel] == own else zero
            else:
                count = row.dtype.type(counts[voxel] if reduction == MEAN else 1)
                for channel in range(len(row)):
                    row[channel] = gradient[channel] / count
        first = take(queue) * _POINTS_PER_TASK
