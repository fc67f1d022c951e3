"""Deformable attention, as BEVFormer and its descendants call it."""

from __future__ import annotations

import torch
from torch import Tensor

from mmops.compat import _attention
from mmops.compat.mmcv.extension._buffers import fill

__all__ = ["ms_deform_attn_backward", "ms_deform_attn_forward"]


@torch.no_grad()
def ms_deform_attn_forward(
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: int,
) -> Tensor:
    levels = value_spatial_shapes, value_level_start_index
    return _attention.ms_deform_attn_forward(value, *levels, sampling_locations, attention_weights)


def ms_deform_attn_backward(
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    grad_output: Tensor,
    grad_value: Tensor,
    grad_sampling_loc: Tensor,
    grad_attn_weight: Tensor,
    im2col_step: int,
) -> None:
    inputs = value, value_spatial_shapes, value_level_start_index, sampling_locations, attention_weights
    of_value, of_locations, of_weights = _attention.ms_deform_attn_backward(*inputs, grad_output)
    grad_value.detach().add_(of_value)
    fill("grad_sampling_loc", grad_sampling_loc, of_locations)
    fill("grad_attn_weight", grad_attn_weight, of_weights)
