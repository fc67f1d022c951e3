"""Differentiable sparse layers on mmcv's lists of pairs, which `sparse_ops.get_indice_pairs` makes."""

from __future__ import annotations

from torch import Tensor

from mmops.ops import sparse_ops
from mmops.ops.sparse_ops import indice_maxpool

__all__ = ["indice_conv", "indice_inverse_conv", "indice_maxpool", "indice_subm_conv"]


def indice_conv(
    features: Tensor, filters: Tensor, indice_pairs: Tensor, indice_pair_num: Tensor, num_activate_out: int
) -> Tensor:
    """Convolve `(N, in)` with `(*kernel, in, out)` into `(num_activate_out, out)`."""
    return sparse_ops.indice_conv(features, filters, indice_pairs, indice_pair_num, num_activate_out)


def indice_inverse_conv(
    features: Tensor, filters: Tensor, indice_pairs: Tensor, indice_pair_num: Tensor, num_activate_out: int
) -> Tensor:
    """`indice_conv` from the pairs' outputs to their inputs."""
    return sparse_ops.indice_conv(features, filters, indice_pairs, indice_pair_num, num_activate_out, True)


indice_subm_conv = indice_conv
"""The same function as `indice_conv`: the pairs say all that makes a layer submanifold."""
