"""Ball query: a scan in the order of the indices while hits come quickly, and otherwise a k-d tree.

A ball that holds much of its cloud is full after a few points, which no tree can better.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._points.clouds import Clouds, Point, as_clouds, point_at, squared_length
from mmops.backends.cpu._points.search import CENTRES_PER_TASK, PENDING, Query, in_ball, pad_row, search
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import Array, flat
from mmops.backends.cpu._runtime.threads import run_tasks, take, thread_count
from mmops.backends.cpu._simd import LANES, lane_bits, load_first, lowest_bit

# A scan goes on for so many points, and so many more for each hit. It also ends a cloud that is nearly done.
_PATIENCE, _PATIENCE_PER_HIT, _NEARLY_DONE = 128, 128, 1024
# With fewer centres to a cloud, scanning all of it is quicker than building its tree.
_TREE_FROM = 64


@backend.kernel("ball_query", dtypes=memory.WIDE_DTYPES, memory_format=torch.preserve_format)
def ball_query(
    xyz: Tensor,
    center_xyz: Tensor,
    counts: Tensor | None,
    centre_counts: Tensor | None,
    min_radius: float,
    max_radius: float,
    sample_num: int,
) -> Tensor:
    dtype = torch.promote_types(xyz.dtype, center_xyz.dtype)
    clouds, centres = as_clouds(xyz, dtype, counts), as_clouds(center_xyz, dtype, centre_counts)
    with np.errstate(over="ignore", under="ignore"):
        inner, outer = np.square(np.array([min_radius, max_radius], clouds.xyz.dtype)).tolist()
    query = Query(sample_num, True, inner, outer, 0 if counts is None else -1)
    indices = memory.empty((*center_xyz.shape[:-1], sample_num), torch.int32)
    found, rows, batch = flat(indices), len(centres.xyz) // 3, len(clouds.bounds) - 1
    patience = _PATIENCE if rows >= _TREE_FROM * batch else len(clouds.xyz)
    scanned = min(len(clouds.xyz) // (3 * batch), patience + _NEARLY_DONE)
    run_tasks(_scan, thread_count(rows * 4 * (scanned + sample_num)), found, clouds, centres, query, patience)
    if pending := int(np.count_nonzero(found[::sample_num] == PENDING)):
        search(found, clouds.xyz[:0], clouds, centres, query, pending)
    return indices


@kernel
def _scan(queue: Array, found: Array, clouds: Clouds, centres: Clouds, query: Query, patience: int) -> None:
    rows, cloud = len(centres.xyz) // 3, 0
    start = take(queue) * CENTRES_PER_TASK
    while start < rows:
        for row in range(start, min(start + CENTRES_PER_TASK, rows)):
            while row >= centres.bounds[cloud + 1]:
                cloud += 1
            _scan_row(found, row, clouds, cloud, point_at(centres, row), query, patience)
        start = take(queue) * CENTRES_PER_TASK


@step
def _scan_row(
    found: Array, row: int, clouds: Clouds, cloud: int, centre: Point, query: Query, patience: int
) -> None:
    xyz, total, start, count = clouds.xyz, len(clouds.xyz) // 3, clouds.bounds[cloud], 0
    size = clouds.bounds[cloud + 1] - start
    for first in range(0, size, LANES):
        if first > patience + _PATIENCE_PER_HIT * count and size - first > _NEARLY_DONE:
            found[row * query.k] = PENDING
            return
        at, left = start + first, min(size - first, LANES)
        x, y = load_first(xyz, at, left) - centre[0], load_first(xyz, total + at, left) - centre[1]
        squares = squared_length(x, y, load_first(xyz, 2 * total + at, left) - centre[2])
        hits = lane_bits(in_ball(squares, query)) & (1 << left) - 1
        while hits:
            found[row * query.k + count] = first + lowest_bit(hits)
            count, hits = count + 1, hits & hits - 1
            if count == query.k:
                return
    pad_row(found, row, count, query)
