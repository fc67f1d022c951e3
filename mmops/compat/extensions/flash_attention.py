"""The deformable attention that comes with DCNv4. It takes locations and logits in one tensor."""

from __future__ import annotations

import torch
from torch import Tensor

from mmops.compat._attention import ms_deform_attn_forward
from mmops.compat.extensions.gradients import gradients
from mmops.ops._checks import check_tensor
from mmops.ops._dcn_window import AttentionInputs
from mmops.ops.multi_scale_deform_attn import MultiScaleDeformableAttention


def _as_attention(
    value: Tensor, shapes: Tensor, starts: Tensor, packed: Tensor, points: int
) -> AttentionInputs:
    levels = shapes.shape[0]
    check_tensor("sampling_loc_attn", packed, ("N", "queries", "heads", 3 * levels * points))
    locations, logits = packed.split([2 * levels * points, levels * points], dim=3)
    weights = logits.softmax(3, dtype=torch.promote_types(logits.dtype, torch.float32))
    samples = locations.unflatten(3, (levels, points, 2)), weights.unflatten(3, (levels, points))
    return AttentionInputs(value, shapes, starts, *samples)


def flash_deform_attn_forward(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_loc_attn: Tensor,
    im2col_step: int = 64,
    points: int = 8,
    *launch: int,
) -> Tensor:
    attention = _as_attention(value, spatial_shapes, level_start_index, sampling_loc_attn, points)
    return ms_deform_attn_forward(*attention)


def flash_deform_attn_backward(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_loc_attn: Tensor,
    grad_output: Tensor,
    im2col_step: int = 64,
    points: int = 8,
    *launch: int,
) -> list[Tensor]:
    def as_attention(value: Tensor, packed: Tensor) -> AttentionInputs:
        return _as_attention(value, spatial_shapes, level_start_index, packed, points)

    return gradients(as_attention, [value, sampling_loc_attn], grad_output)


class FlashDeformAttnFunction:
    """The op under DCNv4's name: call `FlashDeformAttnFunction.apply`."""

    apply = staticmethod(flash_deform_attn_forward)


class FlashDeformAttn(MultiScaleDeformableAttention):
    """mmcv's layer has the same parameters. This one has other arguments, and adds no residual."""

    def __init__(self, d_model: int = 256, n_levels: int = 4, n_heads: int = 8, n_points: int = 4) -> None:
        super().__init__(d_model, n_heads, n_levels, n_points, dropout=0.0, batch_first=True)
        self.d_model, self.n_levels, self.n_heads, self.n_points = d_model, n_levels, n_heads, n_points

    def _reset_parameters(self) -> None:
        self.init_weights()

    def forward(  # type: ignore[override]
        self,
        query: Tensor,
        reference_points: Tensor,
        input_flatten: Tensor,
        input_spatial_shapes: Tensor,
        input_level_start_index: Tensor,
        input_padding_mask: Tensor | None = None,
    ) -> Tensor:
        return super().forward(
            query,
            value=input_flatten,
            identity=query.new_zeros(()),
            key_padding_mask=input_padding_mask,
            reference_points=reference_points,
            spatial_shapes=input_spatial_shapes,
            level_start_index=input_level_start_index,
        )
