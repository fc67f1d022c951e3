"""Both deformable convolutions as ONNX's DeformConv."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from mmops.onnx._lowering import at_least_float32, lowering, node


@lowering("modulated_deform_conv2d")
def modulated_deform_conv2d(
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    deform_groups: int,
) -> Tensor:
    return node(
        "DeformConv",
        at_least_float32(input, weight, offset, bias if bias is not None and bias.numel() else None, mask),
        (input.shape[0], weight.shape[0], *offset.shape[2:]),
        strides=list(stride),
        pads=[*padding, *padding],
        dilations=list(dilation),
        group=groups,
        offset_group=deform_groups,
    )


@lowering("deform_conv2d")
def deform_conv2d(input: Tensor, offset: Tensor, weight: Tensor, *options: Any) -> Tensor:
    return modulated_deform_conv2d(input, offset, None, weight, None, *options)
