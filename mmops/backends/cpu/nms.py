"""Greedy NMS in about linear time.

Boxes are visited by falling score and tested against the kept ones, 16 at a time. Two boxes can overlap
by more than the threshold only if their centres are close, so the kept are filed in a grid by centre,
and a box meets only those in the cells within its reach. Classes run on separate threads.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._boxes import sorting
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import Array, flat, to_tensor
from mmops.backends.cpu._runtime.scratch import clear, indices, scratch
from mmops.backends.cpu._runtime.threads import run_tasks, take, thread_count
from mmops.backends.cpu._simd import LANES, any_lane, load_first, maximum, minimum

_BOXES_PER_CELL = 24
# A box costs about as much as so many multiply-adds of a pooling kernel.
_WORK_PER_BOX = 300


@backend.kernel("nms", dtypes=memory.WIDE_DTYPES)
def nms(boxes: Tensor, scores: Tensor, *options: Any) -> Tensor:
    return batched_nms.function(boxes, scores, None, *options)


@backend.kernel("batched_nms", dtypes=memory.WIDE_DTYPES)
def batched_nms(
    boxes: Tensor,
    scores: Tensor,
    idxs: Tensor | None,
    iou_threshold: float,
    offset: int,
    score_threshold: float,
    max_num: int,
) -> Tensor:
    ranks = flat(scores)
    order = sorting.by_falling_score(ranks)
    if score_threshold > 0:
        order = order[ranks[order] > ranks.dtype.type(score_threshold)]
    grouped, bounds = sorting.by_class(order, idxs)
    kept = np.zeros(len(ranks), np.bool_)
    threads = min(thread_count(_WORK_PER_BOX * len(order)), len(bounds) - 1)
    run_tasks(_suppress, threads, kept, flat(boxes), grouped, bounds, iou_threshold, offset, max_num)
    order = order[kept[order]]
    return to_tensor(order[:max_num] if max_num > 0 else order)


@step
def _read(boxes: Array, box: int, offset: Any) -> tuple[Any, bool]:
    """Return a box's corners and area, and whether it can overlap anything."""
    x1, y1, x2, y2 = boxes[4 * box], boxes[4 * box + 1], boxes[4 * box + 2], boxes[4 * box + 3]
    area = (x2 - x1 + offset) * (y2 - y1 + offset)
    return (x1, y1, x2, y2, area), (x2 - x1 + offset > 0) & (area > 0) & (area < math.inf)


@step
def _centre(low: Any, high: Any) -> float:
    return 0.5 * low + 0.5 * high


@step
def _cell(position: float, axis: Any) -> int:
    origin, density, cells, _ = axis
    cell = (position - origin) * density
    return int(min(cell, cells - 1)) if cell > 0 else 0


@step
def _cells_in_reach(low: Any, high: Any, offset: Any, threshold: float, axis: Any) -> tuple[int, int]:
    """Return the first and the last cell in which the centre of a box that suppresses this one can lie.

    Along an axis, such a pair shares more than `threshold` of either side. The slack covers rounding.
    """
    side, centre = 0.0 + high - low + offset, _centre(low, high)
    longest_other = min(side / threshold, axis[3])
    reach = max(
        (1 - threshold) * side, 0.5 * side + (0.5 - threshold) * longest_other if threshold < 0.5 else 0.0
    )
    reach += 1e-4 * (side + longest_other + offset) + 1e-15 * abs(centre)
    return _cell(centre - reach, axis), _cell(centre + reach, axis)


@step
def _grid_axis(
    boxes: Array, members: Array, span: Any, plane: int, offset: Any
) -> tuple[float, float, float, float]:
    """Return the least centre, the extent of the centres, and the mean and the longest side."""
    least, most, total, longest = math.inf, -math.inf, 0.0, 0.0
    for at in range(span[0], span[1]):
        box, overlaps = _read(boxes, members[at], offset)
        if overlaps:
            centre, side = _centre(box[plane], box[plane + 2]), 0.0 + box[plane + 2] - box[plane] + offset
            least, most, total, longest = (
                min(least, centre),
                max(most, centre),
                total + side,
                max(longest, side),
            )
    return least, max(most - least, 0.0), total / (span[1] - span[0]), longest


@step
def _lay_grid(boxes: Array, members: Array, span: Any, offset: Any) -> tuple[Any, Any]:
    """Return, for x and for y, the origin, cells per unit, cells and longest side."""
    most = (span[1] - span[0]) // _BOXES_PER_CELL
    if most < 4:
        return (0.0, 0.0, 1, 0.0), (0.0, 0.0, 1, 0.0)
    x, y = _grid_axis(boxes, members, span, 0, offset), _grid_axis(boxes, members, span, 1, offset)
    columns, rows = x[1] / x[2], y[1] / y[2]  # A cell is about a box wide.
    columns, rows = min(columns, most) if columns > 1 else 1.0, min(rows, most) if rows > 1 else 1.0
    shrink = max(math.sqrt(columns * rows / most), 1.0)
    across, down = max(int(columns / shrink), 1), max(int(rows / shrink), 1)
    return (x[0], across / x[1], across, x[3]), (y[0], down / y[1], down, y[3])


@step
def _is_suppressed(
    box: Any, filed: Array, stride: int, start: int, end: int, threshold: Any, offset: Any
) -> bool:
    """Test a box against the kept boxes of one cell. Lanes past the end have no area, and are left out."""
    x1, y1, x2, y2, area = box
    for at in range(start, end, LANES):
        count = end - at
        left, top = (
            maximum(load_first(filed, at, count), x1),
            maximum(load_first(filed, stride + at, count), y1),
        )
        right = minimum(load_first(filed, 2 * stride + at, count), x2)
        bottom = minimum(load_first(filed, 3 * stride + at, count), y2)
        areas = load_first(filed, 4 * stride + at, count)
        shared = maximum(right - left + offset, 0) * maximum(bottom - top + offset, 0)
        if any_lane((shared / (areas + area - shared) > threshold) & (areas > 0)):
            return True
    return False


@kernel
def _suppress(
    queue: Array,
    kept: Array,
    boxes: Array,
    members: Array,
    bounds: Array,
    iou_threshold: float,
    pad: int,
    max_num: int,
) -> None:
    threshold, offset = boxes.dtype.type(iou_threshold), boxes.dtype.type(pad)
    group = take(queue)
    while group < len(bounds) - 1:
        span = bounds[group], bounds[group + 1]
        count = span[1] - span[0]
        x, y = _lay_grid(boxes, members, span, offset)
        # Each cell has room for all of its boxes. `filed` is five rows: the corners and the area.
        starts, ends, homes, filed = (
            indices(x[2] * y[2]),
            indices(x[2] * y[2]),
            indices(count),
            scratch(boxes, 5 * count),
        )
        clear(ends)
        for at in range(count):
            box, _ = _read(boxes, members[span[0] + at], offset)
            homes[at] = _cell(_centre(box[1], box[3]), y) * x[2] + _cell(_centre(box[0], box[2]), x)
            ends[homes[at]] += 1
        start = 0
        for cell in range(len(ends)):
            starts[cell], ends[cell], start = start, start, start + ends[cell]

        wanted = max_num if max_num > 0 else count
        for at in range(count):
            box, overlaps = _read(boxes, members[span[0] + at], offset)
            if overlaps:
                home = homes[at]
                suppressed = _is_suppressed(box, filed, count, starts[home], ends[home], threshold, offset)
                if not suppressed and len(ends) > 1:
                    left, right = _cells_in_reach(box[0], box[2], offset, iou_threshold, x)
                    top, bottom = _cells_in_reach(box[1], box[3], offset, iou_threshold, y)
                    for row in range(top, bottom + 1):
                        for cell in range(row * x[2] + left, row * x[2] + right + 1):
                            if cell != home and not suppressed:
                                suppressed = _is_suppressed(
                                    box, filed, count, starts[cell], ends[cell], threshold, offset
                                )
                if suppressed:
                    continue
                for part in range(5):
                    filed[part * count + ends[home]] = box[part]
                ends[home] += 1
            kept[members[span[0] + at]] = True
            wanted -= 1
            if wanted == 0:
                break
        group = take(queue)
