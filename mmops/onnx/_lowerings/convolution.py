"""Deformable convolutions: ONNX's DeformConv or, before opset 19, samples and a product."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mmops.onnx._lowering import lowering
from mmops.onnx._lowerings._bilinear import sample_zero_padded
from mmops.onnx._value import Value


@lowering("modulated_deform_conv2d")
def modulated_deform_conv2d(
    input: Value,
    offset: Value,
    mask: Value | None,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    deform_groups: int,
) -> Value:
    graph = input.graph
    if bias is None or 0 in bias.fixed_sizes:
        bias = graph.full([weight.fixed_size(0)], 0, input.dtype)
    if graph.opset >= 19:
        return input.apply(
            "DeformConv",
            *[weight, offset, bias] + ([] if mask is None else [mask]),
            strides=list(stride),
            pads=[*padding, *padding],
            dilations=list(dilation),
            group=groups,
            offset_group=deform_groups,
        )
    kernel, outputs = [weight.fixed_size(2), weight.fixed_size(3)], offset.shape[2:]
    taps, positions = kernel[0] * kernel[1], outputs[0] * outputs[1]

    def undeformed(axis: int) -> Value:
        along_kernel, along_map = (graph.arange(size[axis], input.dtype) for size in (kernel, outputs))
        return along_kernel[:, None] * dilation[axis] + along_map * stride[axis] - padding[axis]

    moves = offset.reshape(-1, *kernel, 2, *outputs)
    y = (moves[:, :, :, 0] + undeformed(0)[:, None, :, None]).reshape(-1, taps, positions)
    x = (moves[:, :, :, 1] + undeformed(1)[:, None]).reshape(-1, taps, positions)
    _, channels, height, width = input.shape
    columns = sample_zero_padded(input.reshape(-1, channels // deform_groups, height, width), y, x)
    if mask is not None:
        columns = columns * mask.reshape(-1, 1, taps, positions)
    depth = weight.fixed_size(1) * taps
    output = weight.reshape(groups, -1, depth) @ columns.reshape(-1, groups, depth, positions)
    return output.reshape(-1, weight.fixed_size(0), *outputs) + bias[:, None, None]


@lowering("deform_conv2d")
def deform_conv2d(input: Value, offset: Value, weight: Value, *options: Any) -> Value:
    return modulated_deform_conv2d(input, offset, None, weight, None, *options)
