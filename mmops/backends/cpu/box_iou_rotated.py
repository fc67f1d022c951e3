"""Overlaps of rotated boxes and quadrilaterals. Only pairs whose bounds touch are queued to be clipped."""

from __future__ import annotations

from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._boxes.clipping import WORK_SIZE, overlaps
from mmops.backends.cpu._boxes.polygons import WORK_PER_BOX, Polygons, bounds_of, prepare, queue_touching
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import kernel
from mmops.backends.cpu._runtime.memory import Array, flat
from mmops.backends.cpu._runtime.scratch import clear, indices, scratch
from mmops.backends.cpu._runtime.threads import run_tasks, take, thread_count
from mmops.backends.cpu._simd import LANES

# So many boxes of each side are prepared at a time, in 14 MB.
BLOCK = 1 << 17
# A task's columns have their bounds in the first-level cache.
_COLUMNS_PER_TASK = 512
_PAIRS_PER_TASK = 1 << 14
_ALIGNED_PER_TASK = 512
# Successive tasks lie in different stripes of the result, so that threads do not wait for each other's page
# faults.
_STRIPES = 8
_PAIRS_PER_BATCH = 256
_WORK_PER_PAIR = 20


def box_iou(bboxes1: Tensor, bboxes2: Tensor, mode: str, aligned: bool, clockwise: bool = True) -> Tensor:
    (rows, fields), columns = bboxes1.shape, 1 if aligned else bboxes2.shape[0]
    result = memory.empty([rows] if aligned else [rows, columns], bboxes1.dtype)

    def block(boxes: Tensor, start: int) -> Polygons:
        return prepare(flat(boxes)[start * fields : (start + BLOCK) * fields], fields, clockwise)

    threads = thread_count(rows * (WORK_PER_BOX if aligned else columns * _WORK_PER_PAIR))
    for row in range(0, rows, BLOCK):
        first = block(bboxes1, row)
        for column in range(0, columns, BLOCK):
            part, second = flat(result)[row * columns + column :], block(bboxes2, row if aligned else column)
            run_tasks(_compare, threads, part, columns, first, second, fields, mode == "iof", aligned)
    return result


backend.kernel("box_iou_rotated", dtypes=memory.WIDE_DTYPES)(box_iou)
backend.kernel("box_iou_quadri", dtypes=memory.WIDE_DTYPES)(box_iou)


@kernel
def _compare(
    queue: Array,
    result: Array,
    stride: int,
    first: Polygons,
    second: Polygons,
    fields: int,
    iof: bool,
    aligned: bool,
) -> None:
    """A task is a tile of the result."""
    (row_shapes, row_bounds), (column_shapes, column_bounds) = first, second
    rows, columns = len(row_bounds) // 4, 1 if aligned else len(column_bounds) // 4
    height = _ALIGNED_PER_TASK if aligned else _PAIRS_PER_TASK // min(columns, _COLUMNS_PER_TASK)
    tiles_across, capacity = -(-columns // _COLUMNS_PER_TASK), _PAIRS_PER_BATCH + _COLUMNS_PER_TASK + LANES
    work, values, pairs = scratch(row_shapes, WORK_SIZE), scratch(row_shapes, capacity), indices(2 * capacity)
    per_stripe, task = -(-rows // (height * _STRIPES)) * tiles_across, take(queue)
    while task < per_stripe * _STRIPES:
        tile = task % _STRIPES * per_stripe + task // _STRIPES
        top, left = tile // tiles_across * height, tile % tiles_across * _COLUMNS_PER_TASK
        bottom, right, count = min(top + height, rows), min(left + _COLUMNS_PER_TASK, columns), 0
        for row in range(top, bottom):
            clear(result[row * stride + left : row * stride + right])
            box, shift = bounds_of(row_bounds, row), row if aligned else 0
            count = queue_touching(pairs, count, row, box, column_bounds, left + shift, right + shift)
            if count >= _PAIRS_PER_BATCH or row == bottom - 1:
                overlaps(values, work, row_shapes, column_shapes, pairs, count, fields, iof)
                for pair in range(count):
                    result[pairs[2 * pair] * stride + (0 if aligned else pairs[2 * pair + 1])] = values[pair]
                count = 0
        task = take(queue)
