"""Greedy NMS, a block of boxes at a time: first against all that were kept, then among themselves."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmops.backends.mlu import backend
from mmops.backends.mlu._tiles import CORES, DTYPES, spans, too_large

# A tile compares BLOCK x BLOCK boxes. Its five float32 temporaries take 320 KB of a core's 384.
BLOCK = 128


class _Boxes(NamedTuple):
    corners_and_area: Tensor  # (5, N)
    labels: Tensor | None  # (2, N), int32

    def pick(self, columns: Tensor) -> "_Boxes":
        labels = None if self.labels is None else self.labels.index_select(1, columns)
        return _Boxes(self.corners_and_area.index_select(1, columns), labels)


def _unsupported(boxes: Tensor, *_: Any) -> str | None:
    return too_large(**{"the table of boxes and areas": 5 * len(boxes)})


@backend.kernel("nms", dtypes=DTYPES, unsupported=_unsupported)
def nms(boxes: Tensor, scores: Tensor, *options: Any) -> Tensor:
    return batched_nms(boxes, scores, None, *options)


@backend.kernel("batched_nms", dtypes=DTYPES, unsupported=_unsupported)
def batched_nms(
    boxes: Tensor,
    scores: Tensor,
    idxs: Tensor | None,
    iou_threshold: float,
    offset: int,
    score_threshold: float,
    max_num: int,
) -> Tensor:
    sides = boxes[:, 2:] - boxes[:, :2] + offset
    # torch_mlu narrows int64 in many operations, so a label is compared as two int32 halves.
    labels = None if idxs is None else idxs[:, None].view(torch.int32).t().contiguous()
    table = _Boxes(torch.cat([boxes.t(), (sides[:, 0] * sides[:, 1])[None]]), labels)
    order = _by_falling_score(scores, score_threshold)
    kept, count = torch.empty_like(order), 0
    limit = max_num if max_num > 0 else len(order)
    for part in spans(len(order), BLOCK):
        block = table.pick(order[part])
        free = torch.ones_like(order[part], dtype=torch.bool)
        for wave in spans(count, CORES * BLOCK):
            free &= ~_overlap(table.pick(kept[:count][wave]), block, iou_threshold, offset).any(0)
        winners = order[part][_settle(free, _overlap(block, block, iou_threshold, offset).triu(1))]
        kept[count : count + len(winners)] = winners
        count += len(winners)
        if count >= limit:
            break
    return kept[: min(count, limit)].long()


def _by_falling_score(scores: Tensor, threshold: float) -> Tensor:
    """Return int32 indices. NaN goes first and -0 ties with 0, whatever the device's sort makes of them."""
    order = (scores.masked_fill(scores.isnan(), torch.inf) + 0.0).argsort(descending=True, stable=True).int()
    ranked = scores.index_select(0, order)
    if threshold > 0:
        return order[ranked > threshold]
    return torch.cat([order[ranked.isnan()], order[~ranked.isnan()]])


def _overlap(rows: _Boxes, columns: _Boxes, iou_threshold: float, offset: int) -> Tensor:
    a, b = rows.corners_and_area[:, :, None], columns.corners_and_area[:, None, :]
    sides = a[2:4].minimum(b[2:4]).sub_(a[:2].maximum(b[:2])).add_(offset).clamp_(min=0)
    shared = sides[0] * sides[1]
    over = shared.div_((a[4] + b[4]).sub_(shared)) > iou_threshold
    if rows.labels is None or columns.labels is None:
        return over
    return over & (rows.labels[:, :, None] == columns.labels[:, None, :]).all(0)


def _settle(free: Tensor, beats: Tensor) -> Tensor:
    """Keep each undecided box that no undecided box beats, drop those that it beats, and repeat."""
    kept = torch.zeros_like(free)
    while free.any():
        leaders = free & ~(beats & free[:, None]).any(0)
        kept |= leaders
        free = free & ~leaders & ~(beats & leaders[:, None]).any(0)
    return kept
