"""The features of chosen points."""

from __future__ import annotations

from torch import Tensor

from mmops._core.op import Output, feature, index
from mmops._core.torch_op import TensorOp
from mmops.ops import _clouds
from mmops.ops._checks import INTEGER_DTYPES, check_tensor

__all__ = ["gather_points"]


def _check(features: Tensor, indices: Tensor) -> None:
    check_tensor("features", features, ("B", "C", "N"))
    check_tensor("indices", indices, (features.shape[0], "M"), dtypes=INTEGER_DTYPES, beside=features)
    _clouds.check_point_count("features", features.shape[2])


_op = TensorOp(
    "gather_points",
    tensors=[
        feature("features", "NC?", grad=True, saved=False),
        index("indices", "??", dtype=_clouds.INDEX_DTYPES),
    ],
    output=Output("NC?", like="features"),
    shape=lambda features, indices: (*features.shape[:2], indices.shape[1]),
    family="group_points",
    check=_check,
    check_values=lambda features, indices: _clouds.check_indices(indices, features.shape[2]),
)


@_op.function
def gather_points(features: Tensor, indices: Tensor) -> Tensor:
    """Take the features of the points at `indices`.

    Args:
        features: `(B, C, N)`.
        indices: `(B, M)`.

    Returns:
        `(B, C, M)`.
    """
    return _op(features, indices)
