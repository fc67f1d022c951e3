"""What the overlaps of rotated boxes and of quadrilaterals share."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from mmops._core.op import Output, coordinate
from mmops._core.torch_op import TensorOp
from mmops.ops._checks import as_bool, as_choice, check_tensor


def overlap_op(name: str, columns: int, *more_options: str) -> TensorOp:
    def check(bboxes1: Tensor, bboxes2: Tensor, mode: str, aligned: bool, *_: Any) -> None:
        check_tensor("bboxes1", bboxes1, ("N", columns))
        check_tensor("bboxes2", bboxes2, (bboxes1.shape[0] if aligned else "M", columns), beside=bboxes1)

    return TensorOp(
        name,
        family="box_iou_rotated",
        tensors=[coordinate("bboxes1", "??"), coordinate("bboxes2", "??")],
        options=", ".join(["str mode", "bool aligned", *more_options]),
        output=Output("??", like="bboxes1"),
        shape=lambda first, second, mode, aligned, *_: (first.shape[0], *[second.shape[0]] * (not aligned)),
        check=check,
        check_options=overlap_options,
    )


def without_score(boxes: Any, columns: int) -> Any:
    """Detections carry their score in one more column, and MMRotate's mAP passes them whole."""
    has_score = isinstance(boxes, Tensor) and boxes.dim() == 2 and boxes.shape[1] == columns + 1
    return boxes[:, :columns] if has_score else boxes


def overlap_options(mode: Any, aligned: Any, *_: Any) -> tuple[str, bool]:
    return as_choice("mode", mode, ("iou", "iof")), as_bool("aligned", aligned)
