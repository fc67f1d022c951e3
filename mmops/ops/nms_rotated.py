"""Non-maximum suppression of rotated boxes and of quadrilaterals."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmops._core.op import Output, coordinate, index
from mmops._core.torch_op import TensorOp
from mmops.ops import _boxes
from mmops.ops._checks import as_bool
from mmops.ops.nms import nms_type

__all__ = ["nms_quadri", "nms_rotated"]


def _define(name: str, columns: int, *more_options: str) -> TensorOp:
    return TensorOp(
        name,
        family="nms_rotated",
        tensors=[coordinate("dets", "??"), coordinate("scores", "?"), index("labels", "?", optional=True)],
        options=", ".join(["float iou_threshold", "int max_num", *more_options]),
        output=Output("?", like=torch.int64),
        shape=lambda *_: (None,),
        check=lambda *args: _boxes.check_labelled_boxes(*args, columns=columns, name="dets"),
        check_options=lambda iou_threshold, *_: _boxes.as_iou_threshold(iou_threshold),
        waits_for_host=True,
    )


_rotated = _define("nms_rotated", 5, "bool clockwise")
_quadri = _define("nms_quadri", 8)


def _suppress(
    op: TensorOp, dets: Any, scores: Any, labels: Any, iou_threshold: Any, *options: Any
) -> tuple[Any, Any]:
    as_numpy = isinstance(dets, np.ndarray)
    dets, scores, labels = _boxes.from_numpy(dets), _boxes.from_numpy(scores), _boxes.from_numpy(labels)
    if labels is not None and getattr(labels, "dtype", None) != torch.int64:  # Else the op checks them.
        _boxes.check_boxes_and_scores(dets, scores, 5 if op is _rotated else 8, "dets")
        labels = _boxes.as_labels("labels", labels, dets)
    kept = op(dets, scores, labels, _boxes.as_iou_threshold(iou_threshold), *options)
    dets = _boxes.detections(dets, scores, kept)
    return (dets.numpy(force=True), kept.numpy()) if as_numpy else (dets, kept)


@_rotated.function
def nms_rotated(
    dets: Any, scores: Any, iou_threshold: float, labels: Any = None, clockwise: bool = True
) -> tuple[Any, Any]:
    """Keep each rotated box that no kept box with a higher score overlaps by more than `iou_threshold`.

    Of equal scores the lower index goes first. A box of no area, or with a NaN or an infinity, overlaps
    nothing.

    Args:
        dets: `(N, 5)`: cx, cy, w, h, radians. A tensor or a NumPy array.
        scores: `(N,)`.
        iou_threshold: Suppress where the IoU is greater than this.
        labels: `(N,)`. Boxes with different labels never suppress each other.
        clockwise: Whether a positive angle turns a box clockwise in the image, where y points down.

    Returns:
        The kept boxes with their scores appended, `(M, 6)`, by falling score, and their int64 indices.
        Both are NumPy arrays if `dets` is one.
    """
    return _suppress(_rotated, dets, scores, labels, iou_threshold, -1, as_bool("clockwise", clockwise))


@_quadri.function
def nms_quadri(dets: Any, scores: Any, iou_threshold: float, labels: Any = None) -> tuple[Any, Any]:
    """As `nms_rotated`, for the quadrilaterals that `box_iou_quadri` takes: `dets` is `(N, 8)`."""
    return _suppress(_quadri, dets, scores, labels, iou_threshold, -1)


@nms_type("nms_rotated")
def _rotated_by_class(
    boxes: Tensor,
    scores: Tensor,
    labels: Tensor | None,
    max_num: int,
    iou_threshold: float,
    clockwise: bool = True,
) -> tuple[Tensor, Tensor]:
    clockwise = as_bool("clockwise", clockwise)
    return _suppress(_rotated, boxes, scores, labels, iou_threshold, max_num, clockwise)


@nms_type("nms_quadri")
def _quadri_by_class(
    boxes: Tensor, scores: Tensor, labels: Tensor | None, max_num: int, iou_threshold: float
) -> tuple[Tensor, Tensor]:
    return _suppress(_quadri, boxes, scores, labels, iou_threshold, max_num)
