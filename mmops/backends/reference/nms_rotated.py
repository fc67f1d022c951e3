from torch import Tensor

from mmops.backends.reference import backend
from mmops.backends.reference._boxes.polygons import may_overlap, overlaps_where, polygons
from mmops.backends.reference._boxes.suppression import suppress


def nms(
    dets: Tensor,
    scores: Tensor,
    labels: Tensor | None,
    iou_threshold: float,
    max_num: int,
    clockwise: bool = True,
) -> Tensor:
    boxes = polygons(dets, clockwise)

    def suppresses(a: Tensor, b: Tensor) -> Tensor:
        first, second = boxes.select(a), boxes.select(b)
        near = may_overlap(first.bounds[:, None], second.bounds)
        near = near if labels is None else near & (labels[a, None] == labels[b])
        return overlaps_where(near, first, second, "iou").to(dets.dtype) > iou_threshold

    kept = suppress(scores.argsort(descending=True, stable=True), suppresses)
    return kept[:max_num] if max_num > 0 else kept


backend.kernel("nms_rotated")(nms)
backend.kernel("nms_quadri")(nms)
