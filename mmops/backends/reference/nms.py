from typing import Any

from torch import Tensor

from mmops.backends.reference import backend
from mmops.backends.reference._boxes.suppression import suppress
from mmops.backends.reference._boxes.upright import iou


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
    def suppresses(a: Tensor, b: Tensor) -> Tensor:
        overlaps = iou(boxes[a, None], boxes[b], offset) > iou_threshold
        return overlaps if idxs is None else overlaps & (idxs[a, None] == idxs[b])

    order = scores.argsort(descending=True, stable=True)
    if score_threshold > 0:
        order = order[scores[order] > score_threshold]
    kept = suppress(order, suppresses)
    return kept[:max_num] if max_num > 0 else kept
