"""NMS as ONNX's NonMaxSuppression, and its relatives as a Loop that keeps one box in each step."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import torch

from mmops.onnx._graph import cat
from mmops.onnx._lowering import lowering
from mmops.onnx._lowerings import overlaps
from mmops.onnx._lowerings._groups import groups_of
from mmops.onnx._value import Value

_NO_LIMIT = 2**31 - 1
_FLOAT32 = torch.finfo(torch.float32)


@lowering("nms")
def nms(
    boxes: Value, scores: Value, iou_threshold: float, offset: int, score_threshold: float, max_num: int
) -> Value:
    return _suppress(boxes, _above_the_lowest(scores)[None], iou_threshold, offset, score_threshold, max_num)


@lowering("batched_nms")
def batched_nms(
    boxes: Value,
    scores: Value,
    idxs: Value,
    iou_threshold: float,
    offset: int,
    score_threshold: float,
    max_num: int,
) -> Value:
    """Give each class a row of scores. Moving the classes apart instead would round the coordinates."""
    classes = groups_of(idxs.pad((0, 1))).keys
    rows = _above_the_lowest(scores).where(idxs.eq(classes[:, None]), -math.inf)
    kept = _suppress(boxes, rows, iou_threshold, offset, score_threshold, max_num)
    kept = _by_score(kept, scores)
    return kept[:max_num] if max_num > 0 else kept


def _above_the_lowest(scores: Value) -> Value:
    return scores.maximum(_FLOAT32.min / 2)


def _by_score(indices: Value, scores: Value) -> Value:
    """Sort by falling score, and then by index. OpenVINO's TopK leaves equal values in any order."""
    values, order = scores[indices].topk(indices.size(0), largest=True)
    ranks = (values < values.pad((1, 0), value=-math.inf)[:-1]).long().cumsum()
    return indices[order][(ranks * scores.size(0) + indices[order]).argsort()]


def _suppress(
    boxes: Value, scores: Value, iou_threshold: float, offset: int, score_threshold: float, max_num: int
) -> Value:
    """Return the boxes that each row of `scores` keeps, row after row."""
    # An inverted box overlaps nothing, where ONNX would turn it round.
    corners = cat([boxes[:, :2], (boxes[:, 2:] + offset).maximum(boxes[:, :2])], 1)
    # OpenVINO also suppresses at the threshold itself, so this is the next float32.
    threshold = max(np.nextafter(np.float32(iou_threshold), np.float32(2)).item(), _FLOAT32.tiny)
    return corners[None].apply(
        "NonMaxSuppression",
        scores[None],
        boxes.graph.vector([min(max_num, _NO_LIMIT) if max_num > 0 else _NO_LIMIT]),
        boxes.like([min(threshold, 1.0)]),
        boxes.like([score_threshold if score_threshold > 0 else _FLOAT32.min]),
        dtype=torch.int64,
        rank=2,
    )[:, 2]


@lowering("nms_rotated")
def nms_rotated(
    dets: Value, scores: Value, labels: Value | None, iou_threshold: float, max_num: int, clockwise: bool
) -> Value:
    def suppressed_by(best: Value) -> Value:
        return overlaps.rotated_overlap(dets[best][None], dets, "iou", clockwise) > iou_threshold

    return _greedy(scores, labels, max_num, suppressed_by)


@lowering("nms_quadri")
def nms_quadri(dets: Value, scores: Value, labels: Value | None, iou_threshold: float, max_num: int) -> Value:
    boxes = overlaps.untangled(dets)

    def suppressed_by(best: Value) -> Value:
        return overlaps.quadrilateral_overlap(boxes[best][None], boxes, "iou") > iou_threshold

    return _greedy(scores, labels, max_num, suppressed_by)


def _greedy(
    scores: Value, labels: Value | None, max_num: int, suppressed_by: Callable[[Value], Value]
) -> Value:
    def lower(best: Value, scores: Value) -> tuple[Value, Value]:
        return scores, ~_within_class(suppressed_by(best), labels, best)

    return _keep_in_turn(scores, max_num, lower)[0]


@lowering("soft_nms")
def soft_nms(
    boxes: Value,
    scores: Value,
    idxs: Value | None,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    method: str,
    offset: int,
    max_num: int,
) -> tuple[Value, Value]:
    def lower(best: Value, scores: Value) -> tuple[Value, Value]:
        overlap = overlaps.upright_overlap(boxes[best][None], boxes, "iou", offset)
        if method == "gaussian":
            acts, factor = overlap > 0, (-overlap * overlap / sigma).apply("Exp")
        else:
            acts, factor = overlap >= iou_threshold, 1 - overlap if method == "linear" else overlap * 0
        lowered = (scores * factor).where(_within_class(acts, idxs, best), scores)
        return lowered, lowered.minimum(scores) >= min_score

    return _keep_in_turn(scores, max_num, lower)


def _within_class(acts: Value, labels: Value | None, best: Value) -> Value:
    return acts if labels is None else acts & labels.eq(labels[best])


def _keep_in_turn(
    scores: Value, max_num: int, lower: Callable[[Value, Value], tuple[Value, Value]]
) -> tuple[Value, Value]:
    """Keep the best live box until none is left. Return the kept ones, and their scores.

    `lower(best, scores)` gives the new scores, and which boxes stay alive.
    """
    graph, count = scores.graph, scores.size(0)
    numbers, lowest = graph.arange(count), torch.finfo(scores.dtype).min

    def keep_one(_: Value, scores: Value, alive: Value, kept: Value) -> list[Value]:
        best = scores.maximum(lowest).where(alive, -math.inf).argmax(0)
        lowered, survives = lower(best, scores)
        alive = alive & survives & ~numbers.eq(best)
        return [alive.any(0), lowered.where(alive, scores), alive, kept | numbers.eq(best)]

    most = max_num if max_num > 0 else count
    scores, _, kept = graph.loop(most, count > 0, keep_one, scores, numbers >= 0, numbers < 0)
    indices = _by_score(kept.nonzero()[0], scores)
    return indices, scores[indices]
