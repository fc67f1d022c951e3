"""Sampling the points in each 3D box (Shi et al., PointRCNN, 2019)."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from mmops._core.op import Output, coordinate, feature
from mmops._core.torch_op import TensorOp
from mmops.ops._checks import as_int, check_tensor
from mmops.ops._scans import INT32_MAX, check_points

__all__ = ["RoIPointPool3d", "roipoint_pool3d"]


def _check(points: Tensor, point_features: Tensor, boxes3d: Tensor, num_sampled_points: int) -> None:
    check_points("points", points, ("B", "N", 3))
    check_tensor("point_features", point_features, (*points.shape[:2], "C"), beside=points)
    check_tensor("boxes3d", boxes3d, (points.shape[0], "T", 7), beside=points)
    as_int("num_sampled_points", num_sampled_points, 1, INT32_MAX)


def _shapes(points: Tensor, features: Tensor, boxes: Tensor, samples: int) -> tuple[tuple[int, ...], ...]:
    return (*boxes.shape[:2], samples, 3 + features.shape[2]), boxes.shape[:2]


def _without_points_boxes_or_features(
    points: Tensor, features: Tensor, boxes: Tensor, samples: int
) -> tuple[Tensor, Tensor]:
    if points.numel() and boxes.numel():  # There are only the coordinates to sample.
        pooled, is_empty = _op(points, features.new_zeros(*points.shape[:2], 1), boxes, samples)
        return pooled[..., :3].contiguous(), is_empty
    pooled_shape, flags_shape = _shapes(points, features, boxes, samples)
    return features.new_zeros(pooled_shape), features.new_ones(flags_shape, dtype=torch.int32)


_op = TensorOp(
    "roipoint_pool3d",
    tensors=[coordinate("points", "???"), feature("point_features", "???"), coordinate("boxes3d", "???")],
    options="int num_sampled_points",
    output=(Output("????", like="point_features"), Output("??", like=torch.int32)),
    shape=_shapes,
    check=_check,
    empty=_without_points_boxes_or_features,
)


@_op.function
def roipoint_pool3d(
    points: Tensor, point_features: Tensor, boxes3d: Tensor, num_sampled_points: int = 512
) -> tuple[Tensor, Tensor]:
    """Take the first points in each box, and repeat them in turn if they are too few. There is no gradient.

    Args:
        points: `(B, N, 3)`.
        point_features: `(B, N, C)`.
        boxes3d: `(B, T, 7)`, as the boxes of `points_in_boxes_part`.
        num_sampled_points: How many to take.

    Returns:
        The points' own x, y and z and then their features, `(B, T, num_sampled_points, 3 + C)`; and int32
        `(B, T)`, which is 1 for a box with no point. Such a box's samples are zeros.
    """
    return _op(
        points, point_features, boxes3d, as_int("num_sampled_points", num_sampled_points, 1, INT32_MAX)
    )


class RoIPointPool3d(nn.Module):
    """`roipoint_pool3d` with its option stored."""

    def __init__(self, num_sampled_points: int = 512) -> None:
        super().__init__()
        self.num_sampled_points = as_int("num_sampled_points", num_sampled_points, 1, INT32_MAX)

    def forward(self, points: Tensor, point_features: Tensor, boxes3d: Tensor) -> tuple[Tensor, Tensor]:
        return roipoint_pool3d(points, point_features, boxes3d, self.num_sampled_points)

    def extra_repr(self) -> str:
        return f"num_sampled_points={self.num_sampled_points}"
