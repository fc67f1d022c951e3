"""The overlap of rotated boxes."""

from __future__ import annotations

from torch import Tensor

from mmops.ops import _polygons
from mmops.ops._checks import as_bool

__all__ = ["box_iou_rotated"]

_op = _polygons.overlap_op("box_iou_rotated", 5, "bool clockwise")


@_op.function
def box_iou_rotated(
    bboxes1: Tensor, bboxes2: Tensor, mode: str = "iou", aligned: bool = False, clockwise: bool = True
) -> Tensor:
    """Return how much rotated boxes overlap, always in 0..1.

    A box whose `w * h` is not positive overlaps nothing. One with a NaN or an infinity gives NaN.

    Args:
        bboxes1: `(N, 5)`: cx, cy, w, h, radians. A sixth column, such as a score, is ignored.
        bboxes2: `(M, 5)`.
        mode: "iou" divides the shared area by the union, "iof" by the area of the box from `bboxes1`.
        aligned: Compare each box only with the one in the same row.
        clockwise: Whether a positive angle turns a box clockwise in the image, where y points down.

    Returns:
        `(N, M)`, or `(N,)` if aligned, in the dtype of `bboxes1`. For a gradient, see `diff_iou_rotated_2d`.
    """
    bboxes1, bboxes2 = _polygons.without_score(bboxes1, 5), _polygons.without_score(bboxes2, 5)
    return _op(bboxes1, bboxes2, *_polygons.overlap_options(mode, aligned), as_bool("clockwise", clockwise))
