"""Which quadrilaterals hold which points."""

from __future__ import annotations

import torch
from torch import Tensor

from mmops._core.op import Output, coordinate
from mmops._core.torch_op import TensorOp
from mmops.ops._checks import check_tensor

__all__ = ["points_in_polygons"]


def _check(points: Tensor, polygons: Tensor) -> None:
    check_tensor("points", points, ("N", 2))
    check_tensor("polygons", polygons, ("K", 8), beside=points)


_op = TensorOp(
    "points_in_polygons",
    tensors=[coordinate("points", "??"), coordinate("polygons", "??")],
    output=Output("??", like=torch.float32),
    shape=lambda points, polygons: (points.shape[0], polygons.shape[0]),
    check=_check,
)


@_op.function
def points_in_polygons(points: Tensor, polygons: Tensor) -> Tensor:
    """Return 1 where a point is in a quadrilateral, by the even-odd rule, and else 0, as float32 `(N, K)`.

    A point on a side is outside. So is every point if it or the quadrilateral has a NaN or an infinity.

    Args:
        points: `(N, 2)`: x, y.
        polygons: `(K, 8)`: four corners, running either way round. They need not be convex.
    """
    return _op(points, polygons)
