"""Soft-NMS (Bodla et al., Improving Object Detection With One Line of Code, 2017)."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmops._core.op import Output, coordinate, index
from mmops._core.torch_op import TensorOp
from mmops.ops import _boxes
from mmops.ops._checks import as_choice, as_float, with_older_names
from mmops.ops.nms import nms_type

__all__ = ["soft_nms"]


def _options(
    iou_threshold: Any, sigma: Any, min_score: Any, method: Any, offset: Any, max_num: int
) -> tuple[float, float, float, str, int, int]:
    method = as_choice("method", method, ("linear", "naive", "gaussian"))
    sigma = as_float("sigma", sigma)
    if method == "gaussian" and sigma <= 0:
        raise ValueError(f"sigma must be positive, got {sigma}")
    threshold, least = _boxes.as_iou_threshold(iou_threshold), as_float("min_score", min_score, 0.0)
    return threshold, sigma, least, method, _boxes.as_box_offset(offset), max_num


# Returns the kept boxes' indices and lowered scores. No score that it gets is NaN.
_op = TensorOp(
    "soft_nms",
    tensors=[coordinate("boxes", "??"), coordinate("scores", "?"), index("idxs", "?", optional=True)],
    options="float iou_threshold, float sigma, float min_score, str method, int offset, int max_num",
    output=(Output("?", like=torch.int64), Output("?", like="scores")),
    shape=lambda *_: (("kept",), ("kept",)),
    check=_boxes.check_labelled_boxes,
    check_options=_options,
    waits_for_host=True,
)


@nms_type("soft_nms")
def _class_wise(
    boxes: Tensor,
    scores: Tensor,
    labels: Tensor | None,
    max_num: int,
    iou_threshold: float = 0.3,
    sigma: float = 0.5,
    min_score: float = 1e-3,
    method: str = "linear",
    offset: int = 0,
) -> tuple[Tensor, Tensor]:
    options = _options(iou_threshold, sigma, min_score, method, offset, max_num)
    ranked = scores.nan_to_num(math.inf, math.inf, -math.inf) if isinstance(scores, Tensor) else scores
    kept, lowered = _op(boxes, ranked, labels, *options)
    lowered = torch.where(lowered == math.inf, scores.detach().index_select(0, kept), lowered)
    return torch.cat([boxes.index_select(0, kept), lowered.unsqueeze(1)], dim=1), kept


@_op.function
@with_older_names(iou_thr="iou_threshold")
def soft_nms(
    boxes: Any,
    scores: Any,
    iou_threshold: float = 0.3,
    sigma: float = 0.5,
    min_score: float = 1e-3,
    method: str = "linear",
    offset: int = 0,
) -> tuple[Any, Any]:
    """Keep the best box, lower the scores of those that it overlaps, and repeat with the rest.

    Of equal scores the lower index goes first, and a NaN score ranks as infinity. A box with a NaN or
    infinite corner overlaps nothing.

    Args:
        boxes: `(N, 4)`: x1, y1, x2, y2. A tensor or a NumPy array.
        scores: `(N,)`.
        iou_threshold: "linear" and "naive" act where the IoU is at least this.
        sigma: The width of "gaussian".
        min_score: Drop a box once its score is below this, which is at least 0. The top box always stays.
        method: Multiply a score by `1 - IoU` ("linear"), 0 ("naive") or `exp(-IoU^2 / sigma)` ("gaussian").
        offset: 0 or 1, added to each width and height.

    Returns:
        The kept boxes with their lowered scores appended, `(M, 5)`, by falling score, and their int64
        indices. Both are NumPy arrays if `boxes` is one.
    """
    tensors = _boxes.from_numpy(boxes), _boxes.from_numpy(scores)
    dets, kept = _class_wise(*tensors, None, -1, iou_threshold, sigma, min_score, method, offset)
    return (dets.numpy(force=True), kept.numpy()) if isinstance(boxes, np.ndarray) else (dets, kept)
