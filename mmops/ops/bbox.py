"""The overlap of axis-aligned boxes."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from mmops._core.op import Output, coordinate
from mmops._core.torch_op import TensorOp
from mmops._versions import is_known
from mmops.ops import _boxes
from mmops.ops._checks import as_bool, as_choice, check_tensor

__all__ = ["bbox_overlaps"]


def _overlaps_shape(first: Tensor, second: Tensor, mode: str, aligned: bool, offset: int) -> tuple[int, ...]:
    return (first.shape[0],) if aligned else (first.shape[0], second.shape[0])


def _check(bboxes1: Tensor, bboxes2: Tensor, mode: str, aligned: bool, offset: int) -> None:
    check_tensor("bboxes1", bboxes1, ("M", 4))
    check_tensor("bboxes2", bboxes2, (bboxes1.shape[0] if aligned else "N", 4), beside=bboxes1)


def _options(mode: Any, aligned: Any, offset: Any) -> tuple[str, bool, int]:
    return as_choice("mode", mode, ("iou", "iof")), as_bool("aligned", aligned), _boxes.as_box_offset(offset)


_op = TensorOp(
    "bbox_overlaps",
    family="bbox",
    tensors=[coordinate("bboxes1", "??"), coordinate("bboxes2", "??")],
    options="str mode, bool aligned, int offset",
    output=Output("??", like="bboxes1"),
    shape=_overlaps_shape,
    check=_check,
    check_options=_options,
)


def _with_columns(boxes: Tensor) -> Tensor:
    """An empty list of boxes makes a tensor with no columns."""
    is_bare = isinstance(boxes, Tensor) and boxes.dim() == 1 and is_known(boxes.shape[0] == 0)
    return boxes.view(0, 4) if is_bare else boxes


@_op.function
def bbox_overlaps(
    bboxes1: Tensor, bboxes2: Tensor, mode: str = "iou", aligned: bool = False, offset: int = 0
) -> Tensor:
    """Return how much boxes overlap: 0 if one has no area, NaN if one has a NaN or infinite corner.

    Args:
        bboxes1: `(M, 4)`: x1, y1, x2, y2.
        bboxes2: `(N, 4)`.
        mode: "iou" divides the intersection by the union, "iof" by the area of the first box.
        aligned: Compare each box only with the other list's box of the same row.
        offset: 0 or 1, added to each width and height.

    Returns:
        `(M, N)`, or `(M,)` if aligned, in the dtype of `bboxes1`. It has no gradient.
    """
    return _op(_with_columns(bboxes1), _with_columns(bboxes2), *_options(mode, aligned, offset))
