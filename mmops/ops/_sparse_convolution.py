"""The op that applies a rulebook with weights."""

from __future__ import annotations

import torch
from torch import Tensor

from mmops._core.op import Output, feature, index
from mmops._core.torch_op import TensorOp
from mmops.ops._checks import check_tensor
from mmops.ops.sparse_rulebook import check_links


def _check(features: Tensor, weight: Tensor, sources: Tensor, targets: Tensor) -> None:
    check_links(features, sources, targets)
    check_tensor("weight", weight, (sources.shape[0], features.shape[1], "out"), beside=features)


_op = TensorOp(
    "sparse_convolution",
    tensors=[
        feature("features", "?C", grad=True),
        feature("weight", "???", grad=True),
        index("sources", "??", dtype=torch.int32),
        index("targets", "??", dtype=torch.int32),
    ],
    output=Output("?C", like="features"),
    shape=lambda features, weight, sources, targets: (sources.shape[1], weight.shape[2]),
    family="sparse_conv",
    check=_check,
    autocast="lower",
)


@_op.function
def sparse_convolution(features: Tensor, weight: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
    """Give output row `m` the sum over the taps `t` of `features[sources[t, m]] @ weight[t]`.

    Args:
        features: `(N, in)`.
        weight: `(taps, in, out)`.
        sources: `(taps, M)` from `sparse_rulebook`. A negative entry adds nothing, and one of `N` or more
            makes its row NaN.
        targets: `(taps, N)`, the same links from the inputs' side, which backward follows. Exchange the two
            for an inverse convolution.

    Returns:
        `(M, out)`, in the dtype of `features`.
    """
    return _op(features, weight, sources, targets)
