"""Which 3D boxes hold which points."""

from __future__ import annotations

import torch
from torch import Tensor

from mmops._core.op import Output, coordinate
from mmops._core.torch_op import TensorOp
from mmops.ops._checks import check_tensor
from mmops.ops._scans import check_points

__all__ = ["points_in_boxes_all", "points_in_boxes_cpu", "points_in_boxes_part"]


def _check(points: Tensor, boxes: Tensor) -> None:
    check_points("points", points, ("B", "N", 3))
    check_tensor("boxes", boxes, (points.shape[0], "T", 7), beside=points)


_TENSORS = [coordinate("points", "???"), coordinate("boxes", "???")]
_part = TensorOp(
    "points_in_boxes_part",
    family="points_in_boxes",
    tensors=_TENSORS,
    output=Output("??", like=torch.int32),
    shape=lambda points, boxes: points.shape[:2],
    check=_check,
    empty=lambda points, boxes: points.new_full(points.shape[:2], -1, dtype=torch.int32),
)
_all = TensorOp(
    "points_in_boxes_all",
    family="points_in_boxes",
    tensors=_TENSORS,
    output=Output("???", like=torch.int32),
    shape=lambda points, boxes: (*points.shape[:2], boxes.shape[1]),
    check=_check,
)


@_part.function
def points_in_boxes_part(points: Tensor, boxes: Tensor) -> Tensor:
    """Return the first box that holds each point, or -1, as int32 `(B, N)`.

    A point on the top or the bottom of a box is inside, and one on a side is outside. A point with a NaN is
    in no box, and a box with a NaN or an infinity holds no point.

    Args:
        points: `(B, N, 3)`.
        boxes: `(B, T, 7)`: x, y and z of the centre of the bottom, dx, dy, dz, and the yaw in radians from +x
            toward +y.
    """
    return _part(points, boxes)


@_all.function
def points_in_boxes_all(points: Tensor, boxes: Tensor) -> Tensor:
    """Return 1 where a point is in a box and else 0, as int32 `(B, N, T)`. See `points_in_boxes_part`."""
    return _all(points, boxes)


def points_in_boxes_cpu(points: Tensor, boxes: Tensor) -> Tensor:
    """The same as `points_in_boxes_all`, on any device."""
    return points_in_boxes_all(points, boxes)
