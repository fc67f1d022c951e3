"""What the two deformable convolutions share: their checks, shape rule and base Modules."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mmops._core.op import Output
from mmops.ops._checks import as_int, as_pair, check_tensor, with_older_names

Size = int | Sequence[int]

OPTIONS = "int[] stride, int[] padding, int[] dilation, int groups, int deform_groups"
CONVOLVED = Output("NCHW", like="input", keeps_format=True)
# Keeps the undeformed positions among the integers that float32 holds.
_MAX_STEP = 1 << 16


class Options(NamedTuple):
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]
    groups: int
    deform_groups: int


def as_options(stride: Size, padding: Size, dilation: Size, groups: int, deform_groups: int) -> Options:
    return Options(
        as_pair("stride", stride, 1, _MAX_STEP),
        as_pair("padding", padding, 0, _MAX_STEP),
        as_pair("dilation", dilation, 1, _MAX_STEP),
        as_int("groups", groups, 1),
        as_int("deform_groups", deform_groups, 1),
    )


def output_size(input: Tensor, weight: Tensor, options: Options) -> tuple[int, int]:
    (_, _, height, width), (_, _, rows, columns) = input.shape, weight.shape
    stride, padding, dilation, *_ = options
    return (
        (height + 2 * padding[0] - dilation[0] * (rows - 1) - 1) // stride[0] + 1,
        (width + 2 * padding[1] - dilation[1] * (columns - 1) - 1) // stride[1] + 1,
    )


def check_groups(in_channels: int, out_channels: int, options: Options) -> None:
    for side, channels, name, groups in (
        ("input", in_channels, "groups", options.groups),
        ("input", in_channels, "deform_groups", options.deform_groups),
        ("output", out_channels, "groups", options.groups),
    ):
        if channels % groups != 0:
            raise ValueError(f"{name} must divide the {channels} {side} channels, got {groups}")


def offset_shape(input: Tensor, weight: Tensor, options: Options) -> tuple[int, int, int, int]:
    """Check that the input, weight and options fit, and return the shape that the offset must have."""
    check_tensor("input", input, ("N", "C", "H", "W"))
    check_tensor("weight", weight, ("out_channels", "C / groups", "kh", "kw"), beside=input)
    for name, tensor in (("input", input), ("weight", weight)):
        if tensor.shape[1] * tensor.shape[2] * tensor.shape[3] == 0:
            raise ValueError(f"{name} may be empty in its first dimension only, got {tuple(tensor.shape)}")
    check_groups(input.shape[1], weight.shape[0], options)
    check_tensor("weight", weight, (weight.shape[0], input.shape[1] // options.groups, *weight.shape[2:]))
    height, width = output_size(input, weight, options)
    if height < 1 or width < 1:
        raise ValueError(
            f"input of size {tuple(input.shape[2:])} with padding {tuple(options.padding)} must be no "
            f"smaller than the kernel of size {tuple(weight.shape[2:])} "
            f"with dilation {tuple(options.dilation)}"
        )
    return input.shape[0], 2 * options.deform_groups * weight.shape[2] * weight.shape[3], height, width


takes_deformable_groups = with_older_names(deformable_groups="deform_groups")


class DeformableConvolution(nn.Module):
    """A weight and its options, under the names that `nn.Conv2d` has for them."""

    # `mmcv.cnn.ConvModule` copies these two from its convolution.
    transposed = False
    output_padding = (0,)

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Size, options: Options, bias: bool
    ) -> None:
        super().__init__()
        self.in_channels = as_int("in_channels", in_channels, 1)
        self.out_channels = as_int("out_channels", out_channels, 1)
        self.kernel_size = as_pair("kernel_size", kernel_size, 1)
        check_groups(self.in_channels, self.out_channels, options)
        self.stride, self.padding, self.dilation, self.groups, self.deform_groups = options
        self.weight = nn.Parameter(
            torch.empty(self.out_channels, self.in_channels // self.groups, *self.kernel_size)
        )
        self.bias: nn.Parameter | None
        self.register_parameter("bias", nn.Parameter(torch.zeros(self.out_channels)) if bias else None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._parameters.setdefault("bias", None)  # mmcv's `DeformConv2d` has no such attribute.

    def _options(self) -> tuple[tuple[int, int], tuple[int, int], tuple[int, int], int, int]:
        return self.stride, self.padding, self.dilation, self.groups, self.deform_groups

    def _add_conv_offset(self, values_per_sample: int) -> None:
        """Make this a Pack: add the dense convolution that predicts where it samples."""
        channels = values_per_sample * self.deform_groups * self.kernel_size[0] * self.kernel_size[1]
        self.conv_offset = nn.Conv2d(
            self.in_channels, channels, self.kernel_size, self.stride, self.padding, self.dilation
        )

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, stride={self.stride}, "
            f"padding={self.padding}, dilation={self.dilation}, groups={self.groups}, "
            f"deform_groups={self.deform_groups}, bias={self.bias is not None}"
        )


def zero_parameters(*modules: nn.Module) -> None:
    for module in modules:
        for parameter in module.parameters():
            nn.init.zeros_(parameter)
