"""The even-odd rule, for those points that lie within a quadrilateral's bounds."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._boxes.polygons import Bounds, queue_touching
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import Array, flat
from mmops.backends.cpu._runtime.scratch import clear, doubles, indices
from mmops.backends.cpu._runtime.threads import run_tasks, take, thread_count

_PAIRS_PER_TASK = 1 << 15
_COLUMNS_PER_PASS = 512
_WORK_PER_PAIR = 10


@backend.kernel("points_in_polygons", dtypes=memory.WIDE_DTYPES)
def points_in_polygons(points: Tensor, polygons: Tensor) -> Tensor:
    result = memory.empty([points.shape[0], polygons.shape[0]], torch.float32)
    threads = thread_count(_WORK_PER_PAIR * result.numel())
    run_tasks(_locate, threads, flat(result), flat(points), flat(polygons))
    return result


@step
def _holds(corners: Array, at: int, x: float, y: float) -> bool:
    """Count the sides that cross the ray from the point toward +x."""
    inside = on_a_side = False
    end_x, end_y = corners[at + 6] - x, corners[at + 7] - y
    for corner in range(4):
        start_x, start_y = end_x, end_y
        end_x, end_y = corners[at + 2 * corner] - x, corners[at + 2 * corner + 1] - y
        turn = start_x * end_y - start_y * end_x
        inside ^= ((start_y > 0) != (end_y > 0)) & ((turn > 0) == (end_y > 0))
        on_a_side |= (turn == 0) & (start_x * end_x + start_y * end_y <= 0)
    return inside and not on_a_side


@step
def _find_bounds(bounds: Array, corners: Array, count: int) -> None:
    """Those of a quadrilateral that is not finite are NaN, and touch nothing."""
    for column in range(count):
        poison = 0.0
        for at in range(8 * column, 8 * column + 8):
            poison += 0 * corners[at]
        for axis in range(2):
            at = 8 * column + axis
            values = corners[at], corners[at + 2], corners[at + 4], corners[at + 6]
            bounds[axis * _COLUMNS_PER_PASS + column] = min(*values) + poison
            bounds[(2 + axis) * _COLUMNS_PER_PASS + column] = max(*values) + poison


@kernel
def _locate(queue: Array, result: Array, points: Array, corners: Array) -> None:
    rows, columns = len(points) // 2, len(corners) // 8
    bounds, pairs = doubles(4 * _COLUMNS_PER_PASS), indices(2 * _COLUMNS_PER_PASS)
    height = _PAIRS_PER_TASK // min(columns, _COLUMNS_PER_PASS)
    top = take(queue) * height
    while top < rows:
        bottom = min(top + height, rows)
        clear(result[top * columns : bottom * columns])
        for left in range(0, columns, _COLUMNS_PER_PASS):
            count = min(columns - left, _COLUMNS_PER_PASS)
            _find_bounds(bounds, corners[8 * left :], count)
            for row in range(top, bottom):
                x, y = np.float64(points[2 * row]), np.float64(points[2 * row + 1])
                for pair in range(queue_touching(pairs, 0, row, Bounds(x, y, x, y), bounds, 0, count)):
                    column = left + pairs[2 * pair + 1]
                    result[row * columns + column] = _holds(corners, 8 * column, x, y)
        top = take(queue) * height
