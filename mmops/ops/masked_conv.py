"""A convolution that is wanted only at some positions (Wang et al., Guided Anchoring, 2019)."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from mmops.layout._functions import takes_layouts
from mmops.ops._checks import FLOAT_DTYPES, INTEGER_DTYPES, as_pair, check_tensor

__all__ = ["MaskedConv2d", "masked_conv2d"]


def _keep_masked(output: Tensor, mask: Tensor) -> Tensor:
    dtypes = (torch.bool, *FLOAT_DTYPES, *INTEGER_DTYPES)
    check_tensor("mask", mask, (output.shape[0], *output.shape[2:]), dtypes=dtypes, beside=output)
    return output.where((mask if mask.dtype == torch.bool else mask > 0).unsqueeze(1), 0)


@takes_layouts("NCHW", features="NCHW", mask="NHW")
def masked_conv2d(
    features: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    padding: int | tuple[int, int] = 0,
    stride: int | tuple[int, int] = 1,
) -> Tensor:
    """Return `conv2d` where `mask` is positive, and 0, with no bias, elsewhere.

    Args:
        features: `(N, C, H, W)`.
        mask: `(N, h, w)`, for an output of `h` by `w`.
        weight: `(out_channels, C, kh, kw)`.
        bias: `(out_channels,)`, or None.
        padding: As for `conv2d`.
        stride: As for `conv2d`.
    """
    check_tensor("features", features, ("N", "C", "H", "W"))
    check_tensor("weight", weight, ("out_channels", features.shape[1], "kh", "kw"), beside=features)
    if bias is not None:
        check_tensor("bias", bias, weight.shape[:1], beside=features)
    steps = as_pair("stride", stride, 1), as_pair("padding", padding, 0)
    return _keep_masked(nn.functional.conv2d(features, weight, bias, *steps), mask)


class MaskedConv2d(nn.Conv2d):
    """An `nn.Conv2d` whose `forward` may also take the `mask` of `masked_conv2d`."""

    @takes_layouts("NCHW", input="NCHW", mask="NHW")
    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is None:
            return super().forward(input)
        check_tensor("input", input, ("N", self.in_channels, "H", "W"))
        return _keep_masked(super().forward(input), mask)
