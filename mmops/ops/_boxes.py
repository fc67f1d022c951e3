"""What the ops that suppress boxes share."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmops import _versions
from mmops.ops._checks import FLOAT_DTYPES, INTEGER_DTYPES, as_float, as_int, check_tensor


def from_numpy(value: Any) -> Any:
    """Return an array as a tensor, copied so that any strides and read-only memory work."""
    return torch.from_numpy(np.array(value, order="C")) if isinstance(value, np.ndarray) else value


def check_boxes_and_scores(boxes: Tensor, scores: Tensor, columns: int = 4, name: str = "boxes") -> None:
    check_tensor(name, boxes, ("N", columns))
    check_tensor("scores", scores, (boxes.shape[0],), beside=boxes)


def check_labelled_boxes(
    boxes: Tensor, scores: Tensor, labels: Tensor | None, *_: Any, columns: int = 4, name: str = "boxes"
) -> None:
    check_boxes_and_scores(boxes, scores, columns, name)
    if labels is not None:
        check_tensor("labels", labels, (boxes.shape[0],), dtypes=INTEGER_DTYPES, beside=boxes)


def as_iou_threshold(iou_threshold: Any) -> float:
    return as_float("iou_threshold", iou_threshold, 0.0)


def as_box_offset(offset: Any) -> int:
    return as_int("offset", offset, 0, 1)


def as_labels(name: str, labels: Tensor, boxes: Tensor) -> Tensor:
    """Return a class for each box as int64, equal exactly where `labels` are."""
    dtypes = (*INTEGER_DTYPES, torch.bool, *FLOAT_DTYPES)
    check_tensor(name, labels, (boxes.shape[0],), dtypes=dtypes, beside=boxes)
    # Labels cut from a table of detections are floats. Equal values have equal bits, once -0 is 0.
    # ONNX and `torch.jit.trace` can't read bits, so their graphs take them for whole numbers.
    if labels.is_floating_point() and not _versions.is_exporting() and not torch.jit.is_tracing():
        wide = labels.detach().to(torch.promote_types(labels.dtype, torch.float32)) + 0.0
        labels = wide.view(torch.int64 if wide.dtype == torch.float64 else torch.int32)
    return labels.long()


def detections(boxes: Tensor, scores: Tensor, kept: Tensor) -> Tensor:
    """Return the kept boxes, each with its score appended."""
    count = kept.shape[0]
    if not torch.compiler.is_compiling() and type(count) is int and 3 * count > 2 * boxes.shape[0]:
        return torch.column_stack((boxes, scores)).index_select(0, kept)  # Half as many calls.
    return torch.cat([boxes.index_select(0, kept), scores.index_select(0, kept).unsqueeze(1)], dim=1)
