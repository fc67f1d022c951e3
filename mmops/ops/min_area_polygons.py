"""The smallest rectangle round a point set."""

from __future__ import annotations

from torch import Tensor

from mmops._core.op import Output, coordinate
from mmops._core.torch_op import TensorOp
from mmops.ops._checks import check_tensor

__all__ = ["min_area_polygons"]

_op = TensorOp(
    "min_area_polygons",
    tensors=[coordinate("pointsets", "??")],
    output=Output("??", like="pointsets"),
    shape=lambda pointsets: (pointsets.shape[0], 8),
    check=lambda pointsets: check_tensor("pointsets", pointsets, ("N", 18)),
)


@_op.function
def min_area_polygons(pointsets: Tensor) -> Tensor:
    """Return the corners of the rectangle of least area that holds each point set.

    With its axes u = (cos a, sin a) and v = (-sin a, cos a), where 0 <= a < 90 degrees, the corners are
    (max u, min v), (min u, min v), (min u, max v), (max u, max v). Of rectangles with equal areas, that of
    the least a wins. Points on a line give a flat rectangle, and a NaN or an infinity gives a row of NaN.

    Args:
        pointsets: `(N, 18)`: x1, y1, ..., x9, y9.

    Returns:
        `(N, 8)`, in the dtype of `pointsets`. It has no gradient.
    """
    return _op(pointsets)
