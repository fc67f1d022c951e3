"""Soft-NMS. One vector pass for each kept box lowers the other scores and finds the next best.

A box that is kept or dropped gets the score -1, and now and then the rest close up. They stay
in the order of their indices, which breaks ties. Classes run on separate threads.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._boxes import sorting
from mmops.backends.cpu._boxes.upright import BOX_FIELDS, iou, pack_box, packed_box, packed_boxes, read_box
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import Array, flat, to_tensor
from mmops.backends.cpu._runtime.scratch import clear, indices, scratch
from mmops.backends.cpu._runtime.threads import run_tasks, take, thread_count
from mmops.backends.cpu._simd import (
    LANES,
    exp_negative,
    first_lane,
    load,
    maximum,
    splat,
    store,
    where,
    whole_vectors,
)

_METHODS = ("linear", "naive", "gaussian")
_LINEAR, _NAIVE, _GAUSSIAN = range(3)
_GONE = -1.0
_ROUNDS_BETWEEN_CLOSING = 64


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
    given = flat(scores.to(dtype))
    members = np.flatnonzero(given >= given.dtype.type(min_score))
    if len(members) == 0:
        top = scores.argmax()[None]
        return top, scores[top]
    members, bounds = sorting.by_class(members, idxs)
    lowered, classes = np.full_like(given, _GONE), len(bounds) - 1
    threads = min(thread_count(len(members) ** 2 / classes * 4), classes)
    decay = (_METHODS.index(method), iou_threshold, sigma, min_score)
    run_tasks(
        _select, threads, lowered, flat(boxes.to(dtype)), given, members, bounds, decay, offset, max_num
    )
    kept = np.flatnonzero(lowered >= 0)
    kept = kept[sorting.by_falling_score(lowered[kept])][: max_num if max_num > 0 else None]
    return to_tensor(kept), to_tensor(lowered[kept]).to(scores.dtype)


@step
def _lower(live: Array, count: int, table: Array, box: Any, decay: Any, offset: Any) -> Any:
    """Lower the scores by their overlap with `box`, and return the best that is left in each lane."""
    method, threshold, sigma, min_score = decay
    best = splat(live, _GONE)
    for at in range(0, count, LANES):
        overlap, scores = iou(box, packed_boxes(table, at), offset), load(live, at)
        if method == _GAUSSIAN:
            factor = where(overlap > 0, exp_negative(0 - overlap * overlap / sigma), 1)
        else:
            factor = where(overlap >= threshold, 1 - overlap if method == _LINEAR else splat(live, 0), 1)
        lowered = where(factor > 0, scores * factor, 0)
        scores = where((scores >= 0) & (lowered >= min_score), lowered, _GONE)
        store(live, at, scores)
        best = maximum(scores, best)
    return best


@step
def _close_up(live: Array, count: int, table: Array, names: Array) -> int:
    left = 0
    for at in range(count):
        score = live[at]
        if score >= 0:
            live[at] = _GONE
            live[left], names[left] = score, names[at]
            pack_box(table, left, packed_box(table, at))
            left += 1
    return left


@kernel
def _select(
    queue: Array,
    lowered: Array,
    boxes: Array,
    scores: Array,
    members: Array,
    bounds: Array,
    decay: Any,
    pad: int,
    max_num: int,
) -> None:
    offset, lanes = boxes.dtype.type(pad), scratch(boxes, LANES)
    group = take(queue)
    while group < len(bounds) - 1:
        count = bounds[group + 1] - bounds[group]
        table, live, names = (
            scratch(boxes, BOX_FIELDS * whole_vectors(count)),
            scratch(boxes, whole_vectors(count)),
            indices(count),
        )
        clear(table)
        store(live, len(live) - LANES, splat(live, _GONE))
        best, gone = boxes.dtype.type(_GONE), 0
        for at in range(count):
            names[at] = members[bounds[group] + at]
            live[at] = scores[names[at]]
            best = max(best, live[at])
            pack_box(table, at, read_box(boxes, names[at], offset))
        for _ in range(max_num if max_num > 0 else count):
            at = 0
            while first_lane(load(live, at) >= best) == LANES:
                at += LANES
            at += first_lane(load(live, at) >= best)
            lowered[names[at]], live[at] = best, _GONE
            store(lanes, 0, _lower(live, count, table, packed_box(table, at), decay, offset))
            best = lanes[0]
            for lane in range(1, LANES):
                best = max(best, lanes[lane])
            if best < 0:
                break
            gone += 1
            if gone == _ROUNDS_BETWEEN_CLOSING:
                count, gone = _close_up(live, count, table, names), 0
        group = take(queue)
