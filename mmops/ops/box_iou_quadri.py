"""The overlap of quadrilaterals."""

from __future__ import annotations

from torch import Tensor

from mmops.ops import _polygons

__all__ = ["box_iou_quadri"]

_op = _polygons.overlap_op("box_iou_quadri", 8)


@_op.function
def box_iou_quadri(bboxes1: Tensor, bboxes2: Tensor, mode: str = "iou", aligned: bool = False) -> Tensor:
    """Return how much quadrilaterals overlap, always in 0..1.

    They need not be convex, and their corners may run either way round. Corners in an order that makes
    two sides cross are put in one that does not. A quadrilateral of no area overlaps nothing. One with a
    NaN or an infinity gives NaN.

    Args:
        bboxes1: `(N, 8)`: x1, y1, ..., x4, y4.
        bboxes2: `(M, 8)`. In either, a ninth column, such as a score, is ignored.
        mode: "iou" divides the shared area by the union, "iof" by the area of the box from `bboxes1`.
        aligned: Compare each box only with the one in the same row.

    Returns:
        `(N, M)`, or `(N,)` if aligned, in the dtype of `bboxes1`. It has no gradient.
    """
    bboxes1, bboxes2 = _polygons.without_score(bboxes1, 8), _polygons.without_score(bboxes2, 8)
    return _op(bboxes1, bboxes2, *_polygons.overlap_options(mode, aligned))
