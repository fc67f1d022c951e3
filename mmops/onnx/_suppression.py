"""NMS as ONNX's NonMaxSuppression."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from mmops.onnx._lowering import inexpressible, lowering, node, unknown_size

_NO_LIMIT = 2**31 - 1


@lowering("nms")
def nms(
    boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int, score_threshold: float, max_num: int
) -> Tensor:
    least = score_threshold if score_threshold > 0 else None
    return _counted(_suppress("nms", boxes, scores[None], iou_threshold, offset, least, max_num))


@lowering("batched_nms")
def batched_nms(
    boxes: Tensor,
    scores: Tensor,
    idxs: Tensor,
    iou_threshold: float,
    offset: int,
    score_threshold: float,
    max_num: int,
) -> Tensor:
    """Give each class a row of scores. Moving the classes apart instead would round the coordinates."""
    classes = node("Unique", [idxs], (unknown_size(idxs),))
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    rows = scores.clamp(min=torch.finfo(torch.float32).min).where(idxs == classes[:, None], -math.inf)
    least = score_threshold if score_threshold > 0 else -math.inf
    kept = _suppress("batched_nms", boxes, rows, iou_threshold, offset, least, max_num)
    kept = kept.sort().values
    kept = kept.index_select(0, scores.index_select(0, kept).sort(descending=True).indices)  # TopK is stable.
    if max_num > 0:
        kept = node("Slice", [kept, kept.new_zeros(1), kept.new_full((1,), max_num)], (unknown_size(kept),))
    return _counted(kept)


def _counted(kept: Tensor) -> Tensor:
    """Return the indices with a length that the rest of the model can compute with."""
    return kept.index_select(0, (kept >= 0).nonzero()[:, 0])


def _suppress(
    op: str,
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    offset: int,
    least: float | None,
    max_num: int,
) -> Tensor:
    """Return the boxes that each row of `scores` keeps, row after row."""
    if torch.float64 in (boxes.dtype, scores.dtype):
        raise inexpressible(op, "float64 boxes or scores", "NonMaxSuppression takes float32 alone")
    start, end = boxes[:, :2].float(), boxes[:, 2:].float()
    # An inverted box overlaps nothing, where ONNX would turn it round.
    corners = torch.cat([start, (end + offset).maximum(start)], 1)
    options = [
        corners.new_full((1,), max_num if max_num > 0 else _NO_LIMIT, dtype=torch.int64),
        corners.new_full((1,), min(iou_threshold, 1.0)),
        None if least is None else corners.new_full((1,), least),
    ]
    inputs = [corners[None], scores.float()[None], *options]
    return node("NonMaxSuppression", inputs, (unknown_size(start[:, 0]), 3), torch.int64)[:, 2]
