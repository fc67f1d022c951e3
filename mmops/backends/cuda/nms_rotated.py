"""Non-maximum suppression of rotated boxes and of quadrilaterals."""

from torch import Tensor

from mmops.backends.cuda import backend
from mmops.backends.cuda._boxes import quadrilaterals, rotated
from mmops.backends.cuda._boxes.suppression import suppress
from mmops.backends.cuda._runtime.launch import FLOATS


@backend.kernel("nms_rotated", dtypes=FLOATS)
def nms_rotated(
    dets: Tensor, scores: Tensor, labels: Tensor | None, iou_threshold: float, max_num: int, clockwise: bool
) -> Tensor:
    shapes = rotated.prepare(dets, clockwise)
    return suppress(
        shapes, scores, labels, rotated.measure, dets.dtype, "nms_rotated", iou_threshold, max_num=max_num
    )


@backend.kernel("nms_quadri", dtypes=FLOATS)
def nms_quadri(
    dets: Tensor, scores: Tensor, labels: Tensor | None, iou_threshold: float, max_num: int
) -> Tensor:
    shapes, measure = quadrilaterals.prepare(dets), quadrilaterals.measure
    return suppress(shapes, scores, labels, measure, dets.dtype, "nms_quadri", iou_threshold, max_num=max_num)
