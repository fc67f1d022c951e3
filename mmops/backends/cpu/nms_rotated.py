"""Greedy NMS of rotated boxes and quadrilaterals, in linear memory and about linear time.

Boxes are visited by falling score. Each kept box clips only those undecided boxes, in the leaves that a tree
finds for it, whose bounds and areas allow an IoU over the threshold.
`_boxes/greedy.py` says how threads share the work.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._boxes.bvh import (
    Forest,
    Shapes,
    find_leaves,
    found_size,
    slot_of,
    start_search,
    tree_of,
)
from mmops.backends.cpu._boxes.clipping import WORK_SIZE, overlaps
from mmops.backends.cpu._boxes.greedy import DEFERRED, SUPPRESSED, Suppression, first_kept, suppress
from mmops.backends.cpu._boxes.polygons import FIELDS, Polygons, bounds_of, prepare
from mmops.backends.cpu._boxes.upright import (
    BOX_FIELDS,
    Box,
    intersection,
    pack_box,
    packed_box,
    packed_boxes,
)
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import Array, flat, to_tensor
from mmops.backends.cpu._runtime.scratch import clear, indices, scratch
from mmops.backends.cpu._runtime.threads import run_tasks, take
from mmops.backends.cpu._simd import LANES, lane_bits, lowest_bit, minimum, prefetch

_FEWEST_FOR_TREE = 400
_WORK_PER_BOX = 3000
_FEWEST_PER_STRIP = 1000
_PAIRS_PER_BATCH = 40
# A leaf's marks are three runs of a bit for each slot: it has had its turn or is suppressed; a deferred box
# overlaps it; it is in a pair that waits.
_DOUBTED, _WAITING = LANES, 2 * LANES


def nms(
    dets: Tensor,
    scores: Tensor,
    labels: Tensor | None,
    iou_threshold: float,
    max_num: int,
    clockwise: bool = True,
) -> Tensor:
    fields = dets.shape[1]
    boxes = flat(dets).reshape(-1, fields)
    # An IoU is over the threshold if it still is once both are rounded to the boxes' dtype.
    rounded = boxes.dtype.type(min(iou_threshold, 1))
    threshold = float(rounded) + float(np.spacing(rounded)) / 2 * (dets.dtype == torch.float32)

    def kept_of(order: Array) -> Array:
        polygons = prepare(boxes.take(order, 0).ravel(), fields, clockwise)

        def run(fates: Array, members: Array, starts: Array, forest: Forest, threads: int) -> None:
            run_tasks(_suppress, threads, fates, members, starts, forest, polygons, fields, threshold)

        bounds, areas = polygons.bounds.reshape(4, -1).T.flatten(), polygons.shapes[::FIELDS].copy()
        shapes = Shapes(bounds, areas, 0, threshold)
        rotated = Suppression(run, shapes, _WORK_PER_BOX, _FEWEST_FOR_TREE, _FEWEST_PER_STRIP)
        return order[
            suppress(rotated, np.arange(len(order)), None if labels is None else flat(labels)[order])
        ]

    return to_tensor(first_kept(kept_of, flat(scores), max_num))


backend.kernel("nms_rotated", dtypes=memory.WIDE_DTYPES)(nms)
backend.kernel("nms_quadri", dtypes=memory.WIDE_DTYPES)(nms)


@step
def _candidates(box: Box, others: Box, threshold: float) -> int:
    """Return a bit for each of the others whose IoU with `box` may be over the threshold."""
    shared = minimum(minimum(intersection(box, others, 0.0), others.area), box.area)
    threshold *= 1 - 1e-9  # This is a bound, rounded otherwise than the IoU.
    return lane_bits((shared > 0) & (shared > threshold * (others.area - shared + box.area)))


@kernel
def _suppress(
    queue: Array,
    fates: Array,
    members: Array,
    starts: Array,
    forest: Forest,
    polygons: Polygons,
    fields: int,
    threshold: float,
) -> None:
    """A task is one class or strip. Pairs wait to fill vectors, until the box in turn is in one of them."""
    shapes, bounds = polygons
    work = scratch(shapes, WORK_SIZE)
    task = take(queue)
    while task < len(starts) - 1:
        first, count = starts[task], starts[task + 1] - starts[task]
        tree = tree_of(forest, first, count)
        table, polygon_at = scratch(shapes, BOX_FIELDS * LANES * tree.leaves), indices(count)
        found, marks = indices(found_size(tree)), indices(tree.leaves)
        capacity, queued = count + _PAIRS_PER_BATCH + LANES, 0
        # For each pair: its two polygons, the mark that an overlap would set, and its IoU.
        pairs, pair_marks, ious = indices(2 * capacity), indices(capacity), scratch(shapes, capacity)
        clear(table)
        clear(marks)
        start_search(found)
        for number in range(count):
            slot, polygon = slot_of(tree, number), members[first + number]
            x1, y1, x2, y2 = bounds_of(bounds, polygon)
            pack_box(table, slot, Box(x1, y1, x2, y2, shapes[FIELDS * polygon]))
            polygon_at[slot] = polygon
        for number in range(count):
            slot = slot_of(tree, number)
            leaf, bit = slot >> 4, 1 << (slot & 15)
            if queued >= _PAIRS_PER_BATCH or marks[leaf] & bit << _WAITING:
                overlaps(ious, work, shapes, shapes, pairs, queued, fields, False)
                for pair in range(queued):
                    mark = pair_marks[pair]
                    marks[mark >> 6] &= (1 << _WAITING) - 1
                    marks[mark >> 6] |= (ious[pair] > threshold) << (mark & 63)
                queued = 0
            if marks[leaf] & bit:
                fates[first + number] = SUPPRESSED
                continue
            is_deferred = (fates[first + number] == DEFERRED) | (marks[leaf] & bit << _DOUBTED != 0)
            fates[first + number] = DEFERRED * is_deferred
            marks[leaf] |= bit
            box, (begin, end) = packed_box(table, slot), find_leaves(found, tree, number, True)
            for at in range(begin, end):
                leaf = found[at]
                candidates = _candidates(box, packed_boxes(table, leaf * LANES), threshold) & ~marks[leaf]
                marks[leaf] |= candidates << _WAITING
                while candidates:
                    lane, candidates = lowest_bit(candidates), candidates & (candidates - 1)
                    other = polygon_at[leaf * LANES + lane]
                    prefetch(shapes, FIELDS * other + FIELDS // 2)
                    pairs[2 * queued], pairs[2 * queued + 1] = members[first + number], other
                    pair_marks[queued], queued = 64 * leaf + _DOUBTED * is_deferred + lane, queued + 1
        task = take(queue)
