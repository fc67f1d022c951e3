"""Soft-NMS. Each kept box lowers the scores in the leaves that a tree finds for it, 16 at a time.

A heap holds the best box of each leaf. Scores only fall, so an entry can be left stale until it comes to the
top. Of equal scores the lower index is better. Classes run on separate threads.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._boxes import sorting
from mmops.backends.cpu._boxes.bvh import (
    TINY,
    Forest,
    Shapes,
    build_forest,
    find_leaves,
    found_size,
    slot_of,
    start_search,
    tree_of,
)
from mmops.backends.cpu._boxes.upright import (
    BOX_FIELDS,
    Box,
    iou,
    pack_box,
    packed_box,
    packed_boxes,
    read_box,
)
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import Array, flat, to_tensor
from mmops.backends.cpu._runtime.scratch import clear, indices, scratch
from mmops.backends.cpu._runtime.threads import run_tasks, take, thread_count
from mmops.backends.cpu._simd import (
    LANES,
    Real,
    any_lane,
    exp_negative,
    lane_bits,
    lane_max,
    load,
    lowest_bit,
    splat,
    store,
    where,
)

_METHODS = ("linear", "naive", "gaussian")
_LINEAR, _NAIVE, _GAUSSIAN = range(3)
_GONE = -1.0  # The score of a box that is kept or dropped.
_FEWEST_FOR_TREE = 200
_WORK_PER_BOX = 1500


class _Decay(NamedTuple):
    method: int
    threshold: float
    sigma: float
    min_score: float


class _Scores(NamedTuple):
    """The scores of a class, and the heap of its leaves."""

    by_slot: Array
    number_at: Array  # Which box of the class each slot holds.
    heap_scores: Array
    heap_slots: Array


@backend.kernel("soft_nms", dtypes=memory.WIDE_DTYPES)
def soft_nms(
    boxes: Tensor,
    scores: Tensor,
    idxs: Tensor | None,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    method: str,
    offset: int,
    max_num: int,
) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(boxes.dtype, scores.dtype)
    corners, given = flat(boxes.to(dtype)), flat(scores.to(dtype))
    members = np.flatnonzero(given >= given.dtype.type(min_score))
    if len(members) == 0:
        top = scores.argmax()[None]
        return top, scores[top]
    members, starts = sorting.by_class(members, None if idxs is None else flat(idxs))
    threads = min(thread_count(_WORK_PER_BOX * len(members)), len(starts) - 1)
    # At a threshold of 0, "naive" also lowers boxes that are far away.
    fewest = math.inf if method == "naive" and iou_threshold < TINY else _FEWEST_FOR_TREE
    shapes = Shapes(corners, corners[:0], offset, 0.0 if method == "gaussian" else iou_threshold)
    forest = build_forest(shapes, members, starts, fewest, threads)
    lowered, decay = (
        np.full_like(given, _GONE),
        _Decay(_METHODS.index(method), iou_threshold, sigma, min_score),
    )
    run_tasks(_select, threads, lowered, corners, given, members, starts, forest, decay, offset, max_num)
    kept = np.flatnonzero(lowered >= 0)
    kept = kept[sorting.by_falling_score(lowered[kept])][: max_num if max_num > 0 else None]
    return to_tensor(kept), to_tensor(lowered[kept]).to(scores.dtype)


@step
def _lower_leaf(by_slot: Array, table: Array, leaf: int, box: Box, decay: _Decay, offset: Real) -> None:
    method, threshold, sigma, min_score = decay
    scores = load(by_slot, leaf * LANES)
    if any_lane(scores >= 0):
        overlap = iou(box, packed_boxes(table, leaf * LANES), offset)
        if method == _GAUSSIAN:
            factor = where(overlap > 0, exp_negative(0 - overlap * overlap / sigma), 1)
        else:
            factor = where(overlap >= threshold, 1 - overlap if method == _LINEAR else splat(by_slot, 0), 1)
        lowered = where(factor > 0, scores * factor, 0)
        store(by_slot, leaf * LANES, where(scores >= 0, where(lowered >= min_score, lowered, _GONE), _GONE))


@step
def _is_better(score: Real, slot: int, other_score: Real, other_slot: int, number_at: Array) -> bool:
    if score == other_score and score >= 0:
        return number_at[slot] < number_at[other_slot]
    return score > other_score


@step
def _sift_down(scores: _Scores, at: int, leaf: int) -> None:
    """Put a leaf's best box in place of the heap's entry `at`, and let it sink."""
    by_slot, number_at, heap_scores, heap_slots = scores
    best = lane_max(load(by_slot, leaf * LANES))
    ties = lane_bits(load(by_slot, leaf * LANES) == best) if best >= 0 else 1
    best_slot, ties = leaf * LANES + lowest_bit(ties), ties & (ties - 1)
    while ties:
        slot, ties = leaf * LANES + lowest_bit(ties), ties & (ties - 1)
        best_slot = slot if number_at[slot] < number_at[best_slot] else best_slot
    while 2 * at + 1 < len(heap_slots):
        child, other = 2 * at + 1, min(2 * at + 2, len(heap_slots) - 1)
        child += _is_better(
            heap_scores[other], heap_slots[other], heap_scores[child], heap_slots[child], number_at
        )
        if not _is_better(heap_scores[child], heap_slots[child], best, best_slot, number_at):
            break
        heap_scores[at], heap_slots[at], at = heap_scores[child], heap_slots[child], child
    heap_scores[at], heap_slots[at] = best, best_slot


@kernel
def _select(
    queue: Array,
    lowered: Array,
    boxes: Array,
    given: Array,
    members: Array,
    starts: Array,
    forest: Forest,
    decay: _Decay,
    box_offset: int,
    max_num: int,
) -> None:
    offset = boxes.dtype.type(box_offset)
    task = take(queue)
    while task < len(starts) - 1:
        first, count = starts[task], starts[task + 1] - starts[task]
        tree = tree_of(forest, first, count)
        slots, found = LANES * tree.leaves, indices(found_size(tree))
        table, by_slot, number_at = scratch(boxes, BOX_FIELDS * slots), scratch(boxes, slots), indices(slots)
        scores = _Scores(by_slot, number_at, scratch(boxes, tree.leaves), indices(tree.leaves))
        clear(table)
        start_search(found)
        store(by_slot, slots - LANES, splat(by_slot, _GONE))
        for number in range(count):  # Within a class, numbers rise with the indices.
            slot, box = slot_of(tree, number), members[first + number]
            by_slot[slot], number_at[slot] = given[box], number
            pack_box(table, slot, read_box(boxes, box, offset))
        for leaf in range(tree.leaves - 1, -1, -1):
            _sift_down(scores, leaf, leaf)
        wanted = max_num if max_num > 0 else count
        while wanted and scores.heap_scores[0] >= 0:
            slot = scores.heap_slots[0]
            if by_slot[slot] == scores.heap_scores[0]:
                lowered[members[first + number_at[slot]]], by_slot[slot], wanted = (
                    by_slot[slot],
                    _GONE,
                    wanted - 1,
                )
                kept, (begin, end) = packed_box(table, slot), find_leaves(found, tree, number_at[slot], False)
                for at in range(begin, end):
                    _lower_leaf(by_slot, table, found[at], kept, decay, offset)
            _sift_down(scores, 0, slot // LANES)
        task = take(queue)
