"""The deformable convolutions. The plain one names widths before heights."""

from __future__ import annotations

import torch
from torch import Tensor

from mmops import ops
from mmops.compat.mmcv.extension._buffers import add_gradients, fill
from mmops.ops.modulated_deform_conv import read_flat

__all__ = [
    "deform_conv_backward_input",
    "deform_conv_backward_parameters",
    "deform_conv_forward",
    "modulated_deform_conv_backward",
    "modulated_deform_conv_forward",
]


@torch.no_grad()
def deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    offset: Tensor,
    output: Tensor,
    columns: Tensor,
    ones: Tensor,
    kW: int,
    kH: int,
    dW: int,
    dH: int,
    padW: int,
    padH: int,
    dilationW: int,
    dilationH: int,
    group: int,
    deformable_group: int,
    im2col_step: int,
) -> None:
    options = (dH, dW), (padH, padW), (dilationH, dilationW), group, deformable_group
    fill("output", output, ops.deform_conv2d(input, offset, weight, *options))


def deform_conv_backward_input(
    input: Tensor,
    offset: Tensor,
    gradOutput: Tensor,
    gradInput: Tensor,
    gradOffset: Tensor,
    weight: Tensor,
    columns: Tensor,
    kW: int,
    kH: int,
    dW: int,
    dH: int,
    padW: int,
    padH: int,
    dilationW: int,
    dilationH: int,
    group: int,
    deformable_group: int,
    im2col_step: int,
) -> None:
    options = (dH, dW), (padH, padW), (dilationH, dilationW), group, deformable_group
    add_gradients(
        "deform_conv2d", gradOutput, (input, offset, weight, *options), [gradInput, gradOffset, None]
    )


def deform_conv_backward_parameters(
    input: Tensor,
    offset: Tensor,
    gradOutput: Tensor,
    gradWeight: Tensor,
    columns: Tensor,
    ones: Tensor,
    kW: int,
    kH: int,
    dW: int,
    dH: int,
    padW: int,
    padH: int,
    dilationW: int,
    dilationH: int,
    group: int,
    deformable_group: int,
    scale: float,
    im2col_step: int,
) -> None:
    options = (dH, dW), (padH, padW), (dilationH, dilationW), group, deformable_group
    args = input, offset, gradWeight, *options  # The weight's gradient needs only the weight's shape.
    add_gradients("deform_conv2d", gradOutput * scale, args, [None, None, gradWeight])


@torch.no_grad()
def modulated_deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    output: Tensor,
    columns: Tensor,
    kernel_h: int,
    kernel_w: int,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    group: int,
    deformable_group: int,
    with_bias: bool,
) -> None:
    options = (stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w), group, deformable_group
    tensors = input, offset, mask, weight, bias if with_bias else None
    fill("output", output, ops.modulated_deform_conv2d(*tensors, *options))


def modulated_deform_conv_backward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    columns: Tensor,
    grad_input: Tensor,
    grad_weight: Tensor,
    grad_bias: Tensor,
    grad_offset: Tensor,
    grad_mask: Tensor,
    grad_output: Tensor,
    kernel_h: int,
    kernel_w: int,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    group: int,
    deformable_group: int,
    with_bias: bool,
) -> None:
    options = (stride_h, stride_w), (pad_h, pad_w), (dilation_h, dilation_w), group, deformable_group
    # Of contiguous buffers these are views, so the gradients reach the caller.
    offset, mask, grad_offset, grad_mask = (
        read_flat(each, *grad_output.shape[2:]) for each in (offset, mask, grad_offset, grad_mask)
    )
    args = input, offset, mask, weight, bias if with_bias else None, *options
    buffers = grad_input, grad_offset, grad_mask, grad_weight, grad_bias if with_bias else None
    add_gradients("modulated_deform_conv2d", grad_output, args, buffers)
