"""Deformable convolution (Dai et al., Deformable Convolutional Networks, 2017)."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from mmops._core.op import coordinate, feature
from mmops._core.torch_op import TensorOp
from mmops.layout._functions import takes_layouts
from mmops.ops import _deform_conv
from mmops.ops._checks import as_bool, check_tensor
from mmops.ops._deform_conv import Size

__all__ = ["DeformConv2d", "DeformConv2dPack", "deform_conv2d"]


def _check(input: Tensor, offset: Tensor, weight: Tensor, *options: Any) -> None:
    shape = _deform_conv.offset_shape(input, weight, _deform_conv.Options(*options))
    check_tensor("offset", offset, shape, beside=input)


_op = TensorOp(
    "deform_conv2d",
    family="deform_conv",
    tensors=[
        feature("input", "NCHW", grad=True),
        coordinate("offset", "N?HW", grad=True),
        feature("weight", "????", grad=True),
    ],
    options=_deform_conv.OPTIONS,
    output=_deform_conv.CONVOLVED,
    shape=lambda input, offset, weight, *options: (input.shape[0], weight.shape[0], *offset.shape[2:]),
    check=_check,
    check_options=_deform_conv.as_options,
    autocast="lower",
)


def _refuse_bias(bias: Any) -> None:
    if isinstance(bias, Tensor) or (bias is not None and as_bool("bias", bias)):
        got = "a tensor" if isinstance(bias, Tensor) else repr(bias)
        raise ValueError(f"bias must be False, got {got}: only the modulated convolution has a bias")


@_op.function
def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    stride: Size = 1,
    padding: Size = 0,
    dilation: Size = 1,
    groups: int = 1,
    deform_groups: int = 1,
    bias: bool = False,
    im2col_step: int = 32,
) -> Tensor:
    """Convolve, with each tap of the kernel moved by an offset and read bilinearly. The map is 0 outside.

    Args:
        input: Feature maps, `(N, C, H, W)`.
        offset: `(N, deform_groups * kh * kw * 2, h, w)` for an output of `h` by `w`, in pixels. Its
            channels run by group, then by tap, then y and x.
        weight: `(out_channels, C / groups, kh, kw)`.
        stride: As for `conv2d`: an int or `(h, w)`, at most 65,536.
        padding: Likewise.
        dilation: Likewise.
        groups: Splits the input and output channels, as for `conv2d`.
        deform_groups: Splits the input channels into runs that have offsets of their own.
        bias: Must be False.
        im2col_step: Has no effect: any batch size works.

    Returns:
        `(N, out_channels, h, w)`, in the dtype and memory format of `input`.
    """
    _refuse_bias(bias)
    options = _deform_conv.as_options(stride, padding, dilation, groups, deform_groups)
    return _op(input, offset, weight, *options)


class DeformConv2d(_deform_conv.DeformableConvolution):
    """`deform_conv2d` with its weight and options stored. The input may be smaller than the kernel."""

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
        bias: bool = False,
        im2col_step: int = 32,
    ) -> None:
        _refuse_bias(bias)
        options = _deform_conv.as_options(stride, padding, dilation, groups, deform_groups)
        super().__init__(in_channels, out_channels, kernel_size, options, bias=False)
        self.im2col_step = im2col_step
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.kaiming_uniform_(self.weight, nonlinearity="relu")

    def forward(self, x: Tensor, offset: Tensor) -> Tensor:
        return self._convolve(x, offset)

    def _convolve(self, x: Tensor, offset: Tensor) -> Tensor:
        """The Pack's way here too, since TorchScript has no `super()`."""
        return deform_conv2d(x, offset, self.weight, *self._options())


class DeformConv2dPack(DeformConv2d):
    """A `DeformConv2d` that predicts its offsets with `conv_offset`. It starts as a plain convolution."""

    _version = 2

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._add_conv_offset(values_per_sample=2)
        self.init_offset()

    def init_offset(self) -> None:
        _deform_conv.zero_parameters(self.conv_offset)

    @takes_layouts("NCHW", x="NCHW")
    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return self._convolve(x, self.conv_offset(x))
