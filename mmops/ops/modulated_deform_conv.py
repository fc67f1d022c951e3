"""Modulated deformable convolution (Zhu et al., Deformable ConvNets v2, 2019)."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor, nn

from mmops._core.op import coordinate, feature
from mmops._core.torch_op import TensorOp
from mmops.layout._functions import takes_layouts
from mmops.ops import _deform_conv
from mmops.ops._checks import as_bool, check_tensor
from mmops.ops._deform_conv import Size

__all__ = ["ModulatedDeformConv2d", "ModulatedDeformConv2dPack", "modulated_deform_conv2d"]


def _check(
    input: Tensor, offset: Tensor, mask: Tensor, weight: Tensor, bias: Tensor | None, *options: Any
) -> None:
    batch, channels, height, width = _deform_conv.offset_shape(input, weight, _deform_conv.Options(*options))
    check_tensor("offset", offset, (batch, channels, height, width), beside=input)
    check_tensor("mask", mask, (batch, channels // 2, height, width), beside=input)
    if bias is not None:
        is_empty = isinstance(bias, Tensor) and bias.numel() == 0
        check_tensor("bias", bias, bias.shape if is_empty else weight.shape[:1], beside=input)


_op = TensorOp(
    "modulated_deform_conv2d",
    family="deform_conv",
    tensors=[
        feature("input", "NCHW", grad=True),
        coordinate("offset", "N?HW", grad=True),
        coordinate("mask", "N?HW", grad=True),
        feature("weight", "????", grad=True),
        feature("bias", "?", grad=True, optional=True),
    ],
    options=_deform_conv.OPTIONS,
    output=_deform_conv.CONVOLVED,
    shape=lambda input, offset, mask, weight, *options: (input.shape[0], weight.shape[0], *offset.shape[2:]),
    check=_check,
    check_options=_deform_conv.as_options,
    autocast="lower",
)


def read_flat(tensor: Tensor, height: int, width: int) -> Tensor:
    """Return `tensor` in `shape`. From a larger map, take the first values of each sample."""
    if isinstance(tensor, Tensor) and tensor.dim() == 4:
        batch, channels, rows, columns = tensor.shape
        if (rows != height or columns != width) and rows >= height and columns >= width:
            return tensor.flatten(1)[:, : channels * height * width].reshape(batch, channels, height, width)
    return tensor


@_op.function
def modulated_deform_conv2d(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size = 0,
    dilation: Size = 1,
    groups: int = 1,
    deform_groups: int = 1,
) -> Tensor:
    """Convolve as `deform_conv2d` does, with each sample also multiplied by its mask.

    An offset or mask whose map is larger than the output's is not cropped: each sample of it is read flat,
    from its start. MMDetection's DyHead was trained that way.

    Args:
        input: Feature maps, `(N, C, H, W)`.
        offset: `(N, deform_groups * kh * kw * 2, h, w)` for an output of `h` by `w`, in pixels. Its
            channels run by group, then by tap, then y and x.
        mask: `(N, deform_groups * kh * kw, h, w)`.
        weight: `(out_channels, C / groups, kh, kw)`.
        bias: `(out_channels,)`, or None.
        stride: As for `conv2d`: an int or `(h, w)`, at most 65,536.
        padding: Likewise.
        dilation: Likewise.
        groups: Splits the input and output channels, as for `conv2d`.
        deform_groups: Splits the input channels into runs that have offsets and masks of their own.

    Returns:
        `(N, out_channels, h, w)`, in the dtype and memory format of `input`.
    """
    options = _deform_conv.as_options(stride, padding, dilation, groups, deform_groups)
    if isinstance(input, Tensor) and isinstance(weight, Tensor) and input.dim() == weight.dim() == 4:
        height, width = _deform_conv.output_size(input, weight, options)
        if height > 0 and width > 0:
            offset, mask = read_flat(offset, height, width), read_flat(mask, height, width)
    return _op(input, offset, mask, weight, bias, *options)


class ModulatedDeformConv2d(_deform_conv.DeformableConvolution):
    """`modulated_deform_conv2d` with its weight, bias and options stored."""

    @_deform_conv.takes_deformable_groups
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        groups: int = 1,
        deform_groups: int = 1,
        bias: bool | str = True,
    ) -> None:
        options = _deform_conv.as_options(stride, padding, dilation, groups, deform_groups)
        has_bias = bias is not None and (bias == "auto" or as_bool("bias", bias))
        super().__init__(in_channels, out_channels, kernel_size, options, has_bias)
        self.init_weights()

    def init_weights(self) -> None:
        bound = 1 / math.sqrt(self.in_channels * math.prod(self.kernel_size))
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        return self._convolve(x, offset, mask)

    def _convolve(self, x: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        """The Pack's way here too, since TorchScript has no `super()`."""
        return modulated_deform_conv2d(x, offset, mask, self.weight, self.bias, *self._options())


class ModulatedDeformConv2dPack(ModulatedDeformConv2d):
    """A `ModulatedDeformConv2d` that predicts its offsets and masks with `conv_offset`, which starts at 0."""

    _version = 2

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._add_conv_offset(values_per_sample=3)
        _deform_conv.zero_parameters(self.conv_offset)

    def init_weights(self) -> None:
        super().init_weights()
        if hasattr(self, "conv_offset"):  # The base class calls this before there is one.
            _deform_conv.zero_parameters(self.conv_offset)

    @takes_layouts("NCHW", x="NCHW")
    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        samples = self.deform_groups * self.kernel_size[0] * self.kernel_size[1]
        offset, logits = self.conv_offset(x).split([2 * samples, samples], dim=1)
        return self._convolve(x, offset, logits.sigmoid())
