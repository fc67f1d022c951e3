from typing import Any

import torch
from torch import Tensor

from mmops.backends.reference import backend
from mmops.backends.reference._suppression import suppress


@backend.kernel("nms")
def nms(boxes: Tensor, scores: Tensor, *options: Any) -> Tensor:
    return batched_nms(boxes, scores, None, *options)


@backend.kernel("batched_nms")
def batched_nms(
    boxes: Tensor,
    scores: Tensor,
    idxs: Tensor | None,
    iou_threshold: float,
    offset: int,
    score_threshold: float,
    max_num: int,
) -> Tensor:
    x1, y1, x2, y2 = boxes.unbind(1)
    areas = (x2 - x1 + offset) * (y2 - y1 + offset)

    def suppresses(a: Tensor, b: Tensor) -> Tensor:
        width = (torch.minimum(x2[a, None], x2[b]) - torch.maximum(x1[a, None], x1[b]) + offset).clamp(min=0)
        height = (torch.minimum(y2[a, None], y2[b]) - torch.maximum(y1[a, None], y1[b]) + offset).clamp(min=0)
        shared = width * height
        overlaps = shared / (areas[a, None] + areas[b] - shared) > iou_threshold
        return overlaps if idxs is None else overlaps & (idxs[a, None] == idxs[b])

    order = scores.argsort(descending=True, stable=True)
    if score_threshold > 0:
        order = order[scores[order] > score_threshold]
    kept = suppress(order, suppresses)
    return kept[:max_num] if max_num > 0 else kept
