"""Greedy NMS in about linear time.

Boxes are visited by falling score. One that is still standing is kept, and suppresses those that it overlaps,
16 at a time, in the leaves that a tree finds for it. `_boxes/greedy.py` says how threads share the work.
"""

from __future__ import annotations

from typing import Any

from numpy import uintp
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
from mmops.backends.cpu._boxes.greedy import DEFERRED, SUPPRESSED, Suppression, first_kept, suppress
from mmops.backends.cpu._boxes.upright import BOX_FIELDS, iou, pack_box, packed_box, packed_boxes, read_box
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import kernel
from mmops.backends.cpu._runtime.memory import Array, flat, to_tensor
from mmops.backends.cpu._runtime.scratch import clear, indices, scratch
from mmops.backends.cpu._runtime.threads import run_tasks, take
from mmops.backends.cpu._simd import LANES, lane_bits

_WORK_PER_BOX = 300
_FEWEST_FOR_TREE = 600
_FEWEST_PER_STRIP = 8000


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
    corners, labels = flat(boxes), None if idxs is None else flat(idxs)

    def run(fates: Array, members: Array, starts: Array, forest: Forest, threads: int) -> None:
        run_tasks(_suppress, threads, fates, members, starts, forest, corners, iou_threshold, offset)

    shapes = Shapes(corners, corners[:0], offset, iou_threshold)
    upright = Suppression(run, shapes, _WORK_PER_BOX, _FEWEST_FOR_TREE, _FEWEST_PER_STRIP)
    kept = first_kept(lambda order: suppress(upright, order, labels), flat(scores), max_num, score_threshold)
    return to_tensor(kept)


@kernel
def _suppress(
    queue: Array,
    fates: Array,
    members: Array,
    starts: Array,
    forest: Forest,
    boxes: Array,
    threshold: float,
    box_offset: int,
) -> None:
    """A task is one class or strip."""
    offset = boxes.dtype.type(box_offset)
    task = take(queue)
    while task < len(starts) - 1:
        first, count = starts[task], starts[task + 1] - starts[task]
        tree = tree_of(forest, first, count)
        table, found = scratch(boxes, BOX_FIELDS * LANES * tree.leaves), indices(found_size(tree))
        # For each leaf, a bit for each slot that a kept box overlaps, then one for each that a deferred does.
        marks = indices(tree.leaves)
        clear(table)
        clear(marks)
        start_search(found)
        for number in range(count):
            pack_box(table, slot_of(tree, number), read_box(boxes, members[first + number], offset))
        for number in range(count):
            slot = slot_of(tree, number)
            own = marks[uintp(slot >> 4)] >> (slot & 15)
            if own & 1:
                fates[first + number] = SUPPRESSED
                continue
            is_deferred = (fates[first + number] == DEFERRED) | (own >> LANES & 1)
            fates[first + number] = DEFERRED * is_deferred
            box, (begin, end) = packed_box(table, slot), find_leaves(found, tree, number, True)
            for at in range(begin, end):
                leaf = found[uintp(at)]
                overlapped = lane_bits(iou(box, packed_boxes(table, leaf * LANES), offset) > threshold)
                marks[uintp(leaf)] |= overlapped << LANES * is_deferred
        task = take(queue)
