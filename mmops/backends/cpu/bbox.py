"""Overlaps of axis-aligned boxes, 16 at a time. Writing the result is what bounds the speed."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._boxes.upright import BOX_FIELDS, Box, intersection, make_box, packed_boxes, read_box
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import Array, flat
from mmops.backends.cpu._runtime.scratch import scratch
from mmops.backends.cpu._runtime.threads import run_tasks, take, thread_count
from mmops.backends.cpu._simd import (
    LANES,
    Real,
    Vector,
    deinterleave,
    is_nan,
    load_first,
    store,
    store_first,
    where,
)

# A task's tile of the result. The boxes of its columns are packed once, and stay in cache.
_ROWS, _COLUMNS = 64, 2048
_WORK_PER_PAIR = 8


@backend.kernel("bbox_overlaps", dtypes=memory.WIDE_DTYPES)
def bbox_overlaps(bboxes1: Tensor, bboxes2: Tensor, mode: str, aligned: bool, offset: int) -> Tensor:
    dtype = torch.promote_types(bboxes1.dtype, bboxes2.dtype)
    output = memory.empty((len(bboxes1),) if aligned else (len(bboxes1), len(bboxes2)), dtype)
    threads = thread_count(_WORK_PER_PAIR * output.numel())
    arrays = flat(output), flat(bboxes1.to(dtype)), flat(bboxes2.to(dtype))
    run_tasks(_row_by_row if aligned else _all_pairs, threads, *arrays, mode == "iof", offset)
    return output.to(bboxes1.dtype)


@step
def _load_boxes(boxes: Array, row: int, end: int, offset: Real) -> Box:
    """Load up to 16 rows of x1, y1, x2, y2."""
    at, count = 4 * row, 4 * (end - row)
    xs, ys = deinterleave(load_first(boxes, at, count), load_first(boxes, at + LANES, count - LANES))
    at, count = at + 2 * LANES, count - 2 * LANES
    more_xs, more_ys = deinterleave(
        load_first(boxes, at, count), load_first(boxes, at + LANES, count - LANES)
    )
    (x1, x2), (y1, y2) = deinterleave(xs, more_xs), deinterleave(ys, more_ys)
    return make_box(x1, y1, x2, y2, offset)


@step
def _overlaps(a: Box, b: Box, iof: bool, offset: Real) -> Vector:
    shared, both = intersection(a, b, offset), a.area + b.area
    ratio = shared / a.area if iof else shared / (both - shared)
    return where(is_nan(both), math.nan, where(shared > 0, ratio, 0))


@kernel
def _row_by_row(queue: Array, output: Array, first: Array, second: Array, iof: bool, box_offset: int) -> None:
    offset, start = first.dtype.type(box_offset), take(queue) * _COLUMNS
    while start < len(output):
        end = min(start + _COLUMNS, len(output))
        for row in range(start, end, LANES):
            a, b = _load_boxes(first, row, end, offset), _load_boxes(second, row, end, offset)
            store_first(output, row, _overlaps(a, b, iof, offset), end - row)
        start = take(queue) * _COLUMNS


@kernel
def _all_pairs(queue: Array, output: Array, first: Array, second: Array, iof: bool, box_offset: int) -> None:
    rows, columns, offset = len(first) // 4, len(second) // 4, first.dtype.type(box_offset)
    tiles_across, table = (columns + _COLUMNS - 1) // _COLUMNS, scratch(first, BOX_FIELDS * _COLUMNS)
    task = take(queue)
    while task // tiles_across * _ROWS < rows:
        top, left = task // tiles_across * _ROWS, task % tiles_across * _COLUMNS
        count = min(columns - left, _COLUMNS)
        for at in range(0, count, LANES):
            boxes = _load_boxes(second, left + at, left + count, offset)
            for field in range(BOX_FIELDS):
                store(table, at * BOX_FIELDS + field * LANES, boxes[field])
        for row in range(top, min(top + _ROWS, rows)):
            box = read_box(first, row, offset)
            for at in range(0, count, LANES):
                overlaps = _overlaps(box, packed_boxes(table, at), iof, offset)
                store_first(output, row * columns + left + at, overlaps, count - at)
        task = take(queue)
