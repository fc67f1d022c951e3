"""Overlaps of rotated boxes and quadrilaterals. Only pairs whose bounds touch are queued to be clipped."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._boxes import polygons
from mmops.backends.cpu._boxes.polygons import SCRATCH, bounds_of, overlaps
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import Array, flat
from mmops.backends.cpu._runtime.scratch import clear, indices, scratch
from mmops.backends.cpu._runtime.threads import run_tasks, take, thread_count
from mmops.backends.cpu._simd.lanes import lane_bits, lowest_bit
from mmops.backends.cpu._simd.vectors import LANES, load_first

# So many boxes of each side are prepared at a time, in 14 MB.
BLOCK = 1 << 17
# A task's columns have their bounds in the first-level cache.
_COLUMNS_PER_TASK = 512
_PAIRS_PER_TASK = 1 << 14
_ALIGNED_PER_TASK = 512
_STRIPES = 8
_QUEUED = 256
_WORK_PER_PAIR = 20


def box_iou(bboxes1: Tensor, bboxes2: Tensor, mode: str, aligned: bool, clockwise: bool = True) -> Tensor:
    (rows, fields), columns = bboxes1.shape, 1 if aligned else bboxes2.shape[0]
    result = memory.empty([rows] if aligned else [rows, columns], bboxes1.dtype)

    def block(boxes: Tensor, start: int) -> tuple[Array, Array]:
        return polygons.prepare(flat(boxes)[start * fields : (start + BLOCK) * fields], fields, clockwise)

    threads = thread_count(rows * (polygons.WORK_PER_BOX if aligned else columns * _WORK_PER_PAIR))
    for row in range(0, rows, BLOCK):
        first = block(bboxes1, row)
        for column in range(0, columns, BLOCK):
            part, second = flat(result)[row * columns + column :], block(bboxes2, row if aligned else column)
            run_tasks(_compare, threads, part, columns, first, second, fields, mode == "iof", aligned)
    return result


backend.kernel("box_iou_rotated", dtypes=memory.WIDE_DTYPES)(box_iou)
backend.kernel("box_iou_quadri", dtypes=memory.WIDE_DTYPES)(box_iou)


@step
def _queue_near(pairs: Array, count: int, row: int, box: Any, bounds: Array, left: int, right: int) -> int:
    """Add the pairs of a row with those columns whose bounds touch `box`, and return the new count."""
    columns = len(bounds) // 4
    for start in range(left, right, LANES):
        lanes = min(right - start, LANES)
        x1, y1 = load_first(bounds, start, lanes), load_first(bounds, columns + start, lanes)
        x2, y2 = (
            load_first(bounds, 2 * columns + start, lanes),
            load_first(bounds, 3 * columns + start, lanes),
        )
        near = lane_bits((x1 <= box[2]) & (y1 <= box[3]) & (x2 >= box[0]) & (y2 >= box[1])) & (
            (1 << lanes) - 1
        )
        while near:
            pairs[2 * count], pairs[2 * count + 1] = row, start + lowest_bit(near)
            count, near = count + 1, near & (near - 1)
    return count


@kernel
def _compare(
    queue: Array, result: Array, stride: int, first: Any, second: Any, fields: int, iof: bool, aligned: bool
) -> None:
    rows, columns = len(first[1]) // 4, 1 if aligned else len(second[1]) // 4
    height = _ALIGNED_PER_TASK if aligned else _PAIRS_PER_TASK // min(columns, _COLUMNS_PER_TASK)
    across, room = -(-columns // _COLUMNS_PER_TASK), _QUEUED + _COLUMNS_PER_TASK + LANES
    work, values, pairs = scratch(first[0], SCRATCH), scratch(first[0], room), indices(2 * room)
    # Successive tasks lie far apart, so that threads do not wait for each other's page faults.
    per_stripe, task = -(-rows // (height * _STRIPES)) * across, take(queue)
    while task < per_stripe * _STRIPES:
        tile = task % _STRIPES * per_stripe + task // _STRIPES
        top, left = tile // across * height, tile % across * _COLUMNS_PER_TASK
        bottom, right, count = min(top + height, rows), min(left + _COLUMNS_PER_TASK, columns), 0
        for row in range(top, bottom):
            clear(result[row * stride + left : row * stride + right])
            shift = row if aligned else 0
            count = _queue_near(
                pairs, count, row, bounds_of(first[1], row), second[1], left + shift, right + shift
            )
            if count >= _QUEUED or row == bottom - 1:
                overlaps(values, work, first[0], second[0], pairs, count, fields, iof)
                for pair in range(count):
                    result[pairs[2 * pair] * stride + (0 if aligned else pairs[2 * pair + 1])] = values[pair]
                count = 0
        task = take(queue)
