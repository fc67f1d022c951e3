"""Greedy NMS in about linear time.

Boxes are visited by falling score. One that is still standing is kept, and suppresses those that it overlaps,
16 at a time, in the leaves that a tree finds for it. `_boxes/greedy.py` says how threads share the work,
and `_boxes/few.py` has what needs no tree: most classes of up to about 10,000.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy import uintp
from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._boxes import few
from mmops.backends.cpu._boxes.bvh import Forest, Shapes, find_pairs, found_size, slot_of, split_pair, tree_of
from mmops.backends.cpu._boxes.greedy import DEFERRED, KEPT, SUPPRESSED, Suppression, first_kept, suppress
from mmops.backends.cpu._boxes.sieve import PAGE
from mmops.backends.cpu._boxes.upright import BOX_FIELDS, iou, pack_box, packed_box, packed_boxes, read_box
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.addresses import array_at
from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import Array, flat, to_tensor
from mmops.backends.cpu._runtime.scratch import clear, indices, scratch
from mmops.backends.cpu._runtime.threads import run_tasks, take
from mmops.backends.cpu._simd import LANES, lane_bits

_WORK_PER_BOX = 300
_FEWEST_FOR_TREE = 1100
_FEWEST_TO_SORT_APART, _FEWEST_TO_SORT_BY_CLASS = PAGE + 1, few.FEWEST_FOR_SIEVE
_FEWEST_PER_STRIP = 4000
_SEARCHED_TOGETHER = 32
_NO_LABELS = np.zeros(0, np.int64)


@backend.kernel("nms", dtypes=memory.WIDE_DTYPES)
def nms(boxes: Tensor, scores: Tensor, *options: Any) -> Tensor:
    return to_tensor(_keep(flat(boxes), flat(scores), None, *options))


@backend.kernel("batched_nms", dtypes=memory.WIDE_DTYPES)
def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, *options: Any) -> Tensor:
    return to_tensor(_keep(flat(boxes), flat(scores), flat(idxs), *options))


@nms.fused
def detect(boxes: Tensor, scores: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    return detect_by_class(boxes, scores, None, *options)


@batched_nms.fused
def detect_by_class(
    boxes: Tensor, scores: Tensor, idxs: Tensor | None, *options: Any
) -> tuple[Tensor, Tensor]:
    corners, values = flat(boxes), flat(scores)
    rows = _keep(corners, values, None if idxs is None else flat(idxs), *options)
    wider, like = (scores, values) if values.itemsize > corners.itemsize else (boxes, corners)
    dets, kept = wider.new_empty(len(rows), 5), wider.new_empty(len(rows), dtype=torch.int64)
    _gather(like, dets.data_ptr(), kept.data_ptr(), rows, corners, values)
    return dets, kept


@kernel
def _gather(like: Array, dets_at: int, kept_at: int, rows: Array, corners: Array, scores: Array) -> None:
    dets, kept = array_at(like, dets_at, 5 * len(rows)), array_at(rows, kept_at, len(rows))
    for at in range(len(rows)):
        row = kept[at] = rows[at]
        for corner in range(4):
            dets[uintp(5 * at + corner)] = corners[uintp(4 * row + corner)]
        dets[uintp(5 * at + 4)] = scores[uintp(row)]


def _keep(
    corners: Array,
    scores: Array,
    labels: Array | None,
    iou_threshold: float,
    offset: int,
    score_threshold: float,
    max_num: int,
) -> Array:
    count = len(scores)
    if count >= (_FEWEST_TO_SORT_APART if labels is None else _FEWEST_TO_SORT_BY_CLASS):
        return _keep_of_many(corners, scores, labels, iou_threshold, offset, score_threshold, max_num)
    kept, labels = np.empty(count, np.int64), _NO_LABELS if labels is None else labels
    most = max_num if 0 < max_num < count else 0
    count = few.sort_and_suppress(kept, corners, scores, labels, iou_threshold, offset, score_threshold, most)
    return kept[:count]


def _keep_of_many(
    corners: Array,
    scores: Array,
    labels: Array | None,
    iou_threshold: float,
    offset: int,
    score_threshold: float,
    max_num: int,
) -> Array:
    def run(fates: Array, members: Array, starts: Array, forest: Forest, threads: int) -> None:
        run_tasks(_suppress, threads, fates, members, starts, forest, corners, iou_threshold, offset)

    def kept_of(order: Array) -> Array:
        if (kept := few.kept_of(order, corners, labels, iou_threshold, offset)) is not None:
            return kept
        shapes = Shapes(corners, corners[:0], offset, iou_threshold)
        upright = Suppression(run, shapes, _WORK_PER_BOX, _FEWEST_FOR_TREE, _FEWEST_PER_STRIP)
        return suppress(upright, order, labels)

    return first_kept(kept_of, scores, max_num, score_threshold)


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
        table = scratch(boxes, BOX_FIELDS * LANES * tree.leaves)
        found, own_fates = indices(_SEARCHED_TOGETHER * found_size(tree)), fates[first:]
        # For each leaf and fate, a bit for each slot that a box of that fate overlaps.
        marks = indices(tree.leaves)
        clear(table)
        clear(marks)
        for number in range(count):
            pack_box(table, slot_of(tree, number), read_box(boxes, members[first + number], offset))
        for start in range(0, count, _SEARCHED_TOGETHER):
            standing = 0
            for number in range(start, min(start + _SEARCHED_TOGETHER, count)):
                found[uintp(standing)] = number
                standing += _fate(KEPT, marks, slot_of(tree, number)) != SUPPRESSED
            begin, end = find_pairs(found, tree, standing)
            for at in range(begin, end):
                number, leaf = split_pair(tree, found[uintp(at)])
                slot = slot_of(tree, number)
                overlaps = iou(packed_box(table, slot), packed_boxes(table, leaf * LANES), offset)
                others = lane_bits(overlaps > threshold) & ~((leaf == slot >> 4) << (slot & 15))
                marks[uintp(leaf)] |= others << LANES * _fate(own_fates[uintp(number)], marks, slot)
        for number in range(count):  # No mark from a later box has changed a fate.
            own_fates[number] = _fate(own_fates[number], marks, slot_of(tree, number))
        task = take(queue)


@step
def _fate(so_far: int, marks: Array, slot: int) -> int:
    own = marks[uintp(slot >> 4)] >> (slot & 15)
    return max(so_far, SUPPRESSED * (own & 1), DEFERRED * (own >> LANES & 1))
