"""The overlap of point sets' convex hulls with quadrilaterals (Guo et al., Beyond Bounding-Box, 2021)."""

from __future__ import annotations

from torch import Tensor

from mmops._core.op import Output, coordinate
from mmops._core.torch_op import TensorOp
from mmops.ops._checks import check_tensor

__all__ = ["convex_giou", "convex_iou"]


def _check_all_pairs(pointsets: Tensor, polygons: Tensor) -> None:
    check_tensor("pointsets", pointsets, ("N", 18))
    check_tensor("polygons", polygons, ("K", 8), beside=pointsets)


def _check_aligned(pointsets: Tensor, polygons: Tensor) -> None:
    check_tensor("pointsets", pointsets, ("N", 18))
    check_tensor("polygons", polygons, (pointsets.shape[0], 8), beside=pointsets)


_TENSORS = [coordinate("pointsets", "??"), coordinate("polygons", "??")]
_iou = TensorOp(
    "convex_iou",
    tensors=_TENSORS,
    output=Output("??", like="pointsets"),
    shape=lambda pointsets, polygons: (pointsets.shape[0], polygons.shape[0]),
    check=_check_all_pairs,
)
_giou = TensorOp(
    "convex_giou",
    family="convex_iou",
    tensors=_TENSORS,
    output=(Output("?", like="pointsets"), Output("??", like="pointsets")),
    shape=lambda pointsets, polygons: (pointsets.shape[:1], pointsets.shape),
    check=_check_aligned,
)


@_iou.function
def convex_iou(pointsets: Tensor, polygons: Tensor) -> Tensor:
    """Return the IoU of each point set's convex hull with each quadrilateral.

    A hull or a quadrilateral of no area gives 0, and one with a NaN or an infinity gives NaN.

    Args:
        pointsets: `(N, 18)`: x1, y1, ..., x9, y9.
        polygons: `(K, 8)`: four corners, as for `box_iou_quadri`. They need not be convex.

    Returns:
        `(N, K)`, in the dtype of `pointsets`. It has no gradient.
    """
    return _iou(pointsets, polygons)


@_giou.function
def convex_giou(pointsets: Tensor, polygons: Tensor) -> tuple[Tensor, Tensor]:
    """Return the generalised IoU of each point set's hull with its quadrilateral, and its derivative.

    That is `IoU - (C - union) / C`, where C is the area of the hull of both. A ratio of no area to no area
    counts as 0. Neither result is attached to autograd, and both may be written to.

    Args:
        pointsets: `(N, 18)`: x1, y1, ..., x9, y9.
        polygons: `(N, 8)`, as for `convex_iou`.

    Returns:
        The values, `(N,)`.
        Their derivatives by the points, `(N, 18)`. Only corners of the hull have one, and of equal points
            only the first.
    """
    return _giou(pointsets, polygons)
