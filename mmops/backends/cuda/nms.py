"""Non-maximum suppression of axis-aligned boxes."""

from typing import Any

from torch import Tensor

from mmops.backends.cuda import backend
from mmops.backends.cuda._boxes.suppression import suppress
from mmops.backends.cuda._boxes.upright import measure
from mmops.backends.cuda._runtime.launch import FLOATS


@backend.kernel("nms", dtypes=FLOATS)
def nms(boxes: Tensor, scores: Tensor, *options: Any) -> Tensor:
    return suppress(boxes, scores, None, measure, boxes.dtype, "nms", *options)


@backend.kernel("batched_nms", dtypes=FLOATS)
def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, *options: Any) -> Tensor:
    return suppress(boxes, scores, idxs, measure, boxes.dtype, "nms", *options)
