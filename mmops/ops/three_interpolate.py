"""Interpolating features from three points (Qi et al., PointNet++, 2017)."""

from __future__ import annotations

from torch import Tensor

from mmops._core.op import Output, coordinate, feature, index
from mmops._core.torch_op import TensorOp
from mmops.ops import _clouds
from mmops.ops._checks import INTEGER_DTYPES, check_tensor

__all__ = ["three_interpolate"]


def _check(features: Tensor, indices: Tensor, weight: Tensor) -> None:
    check_tensor("features", features, ("B", "C", "N"))
    check_tensor("indices", indices, (features.shape[0], "M", 3), dtypes=INTEGER_DTYPES, beside=features)
    check_tensor("weight", weight, indices.shape, beside=features)
    _clouds.check_point_count("features", features.shape[2])


_op = TensorOp(
    "three_interpolate",
    tensors=[
        feature("features", "NC?", grad=True, saved=False),
        index("indices", "???", dtype=_clouds.INDEX_DTYPES),
        coordinate("weight", "???"),
    ],
    output=Output("NC?", like="features"),
    shape=lambda features, indices, weight: (*features.shape[:2], indices.shape[1]),
    family="group_points",
    check=_check,
    check_values=lambda features, indices, weight: _clouds.check_indices(indices, features.shape[2]),
)


@_op.function
def three_interpolate(features: Tensor, indices: Tensor, weight: Tensor) -> Tensor:
    """Add up the weighted features of three points for each target.

    Args:
        features: `(B, C, N)`.
        indices: `(B, M, 3)`, as `three_nn` gives them.
        weight: `(B, M, 3)`. It gets no gradient.

    Returns:
        `(B, C, M)`.
    """
    return _op(features, indices, weight)
