"""Turned copies of a convolution's filters (Zhou et al., Oriented Response Networks, 2017)."""

from __future__ import annotations

import torch
from torch import Tensor

from mmops.layout._functions import takes_layouts
from mmops.ops._checks import INTEGER_DTYPES, check_tensor

__all__ = ["active_rotated_filter"]


@takes_layouts("????", input="?????", indices="????")
def active_rotated_filter(input: Tensor, indices: Tensor) -> Tensor:
    """Make R copies of each filter, each with its entries in another order.

    Args:
        input: Filters, `(outputs, inputs, orientations, h, w)`.
        indices: Integers, `(orientations, h, w, R)`: where each entry goes in each copy, counting a filter's
            entries from 1. Each copy's must be a permutation; on an accelerator, another gives a copy of NaN.

    Returns:
        `(outputs * R, inputs * orientations, h, w)`.
    """
    check_tensor("input", input, ("outputs", "inputs", "orientations", "h", "w"))
    check_tensor("indices", indices, (*input.shape[2:], "R"), dtypes=INTEGER_DTYPES, beside=input)
    (outputs, inputs, orientations, height, width), copies = input.shape, indices.shape[3]
    entries = orientations * height * width
    targets, sources = indices.reshape(entries, copies).T.long().sort(1)
    wrong = (targets != torch.arange(1, entries + 1, device=input.device)).any(1)
    turned = input.flatten(2).index_select(2, sources.flatten()).view(outputs, inputs, copies, entries)
    if not input.is_cpu or torch.compiler.is_compiling():
        turned = turned.masked_fill(wrong[:, None], torch.nan)
    elif wrong.any():
        copy = int(wrong.nonzero()[0])
        raise ValueError(
            f"indices of copy {copy} must be a permutation of 1 to {entries}, "
            f"got {indices[..., copy].flatten().tolist()}"
        )
    return turned.transpose(1, 2).reshape(outputs * copies, inputs * orientations, height, width)
