"""The backward function of an extension whose forward function is deformable attention in disguise."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mmops.compat._attention import ms_deform_attn_backward
from mmops.ops._dcn_window import AttentionInputs


def gradients(
    as_attention: Callable[..., AttentionInputs], inputs: Sequence[Tensor], grad_output: Tensor
) -> list[Tensor]:
    """Return the gradients of `inputs`. Only `as_attention` runs again, and not the attention itself."""
    with torch.enable_grad():
        leaves = [each.detach().requires_grad_() for each in inputs]
        attention = as_attention(*leaves)
    grads = ms_deform_attn_backward(*attention, grad_output.flatten(1, -2))
    ends = attention.value, attention.sampling_locations, attention.attention_weights
    return list(torch.autograd.grad(ends, leaves, grads))
