"""Mixing the outputs of a bank of weights by scores (Xu et al., PAConv, 2021)."""

from __future__ import annotations

from torch import Tensor

from mmops._core.op import Output, feature, index
from mmops._core.torch_op import TensorOp
from mmops.ops._checks import INTEGER_DTYPES, as_choice, check_tensor

__all__ = ["assign_score_withk"]


def _check(scores: Tensor, points: Tensor, centres: Tensor, indices: Tensor) -> None:
    check_tensor("scores", scores, ("B", "M", "K", "S"))
    check_tensor("point_features", points, (scores.shape[0], "N", scores.shape[3], "C"), beside=scores)
    check_tensor("center_features", centres, points.shape, beside=scores)
    check_tensor("knn_idx", indices, scores.shape[:3], dtypes=INTEGER_DTYPES, beside=scores)


_op = TensorOp(
    "assign_score_withk",
    tensors=[
        feature("scores", "????", grad=True),
        feature("point_features", "????", grad=True),
        feature("center_features", "????", grad=True),
        index("knn_idx", "???"),
    ],
    output=Output("NC??", like="point_features"),
    shape=lambda scores, points, *_: (scores.shape[0], points.shape[3], scores.shape[1], scores.shape[2]),
    check=_check,
)


@_op.function
def assign_score_withk(
    scores: Tensor, point_features: Tensor, center_features: Tensor, knn_idx: Tensor, aggregate: str = "sum"
) -> Tensor:
    """Sum, over a bank of S weights, the score times a neighbour's point feature less its centre's feature.

    Args:
        scores: `(B, M, K, S)`, for K neighbours of each of M centres.
        point_features: `(B, N, S, C)`.
        center_features: `(B, N, S, C)`.
        knn_idx: `(B, M, K)`. Neighbour 0 is the centre. An index out of range gives 0 for its neighbour, or
            for all K if it is the centre's.
        aggregate: "sum", "avg" or "max". As in mmcv, all three sum.

    Returns:
        `(B, C, M, K)`.
    """
    as_choice("aggregate", aggregate, ("sum", "avg", "max"))
    return _op(scores, point_features, center_features, knn_idx)
