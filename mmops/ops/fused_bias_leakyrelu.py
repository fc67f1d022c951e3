"""StyleGAN2's activation (Karras et al., 2020)."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from mmops.ops._checks import as_float, as_int
from mmops.ops.bias_act import bias_act

__all__ = ["FusedBiasLeakyReLU", "fused_bias_leakyrelu"]


def fused_bias_leakyrelu(
    input: Tensor, bias: Tensor | None, negative_slope: float = 0.2, scale: float = 2**0.5
) -> Tensor:
    """Add a bias to each channel of `(N, C, ...)`, apply a leaky ReLU, and multiply by `scale`."""
    slope = as_float("negative_slope", negative_slope)
    return bias_act(input, bias, act="lrelu", alpha=slope, gain=as_float("scale", scale))


class FusedBiasLeakyReLU(nn.Module):
    """`fused_bias_leakyrelu` with a learned `bias`, which starts at zero."""

    def __init__(self, num_channels: int, negative_slope: float = 0.2, scale: float = 2**0.5) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(as_int("num_channels", num_channels, 0)))
        self.negative_slope = as_float("negative_slope", negative_slope)
        self.scale = as_float("scale", scale)

    def forward(self, input: Tensor) -> Tensor:
        return fused_bias_leakyrelu(input, self.bias, self.negative_slope, self.scale)

    def extra_repr(self) -> str:
        return f"{self.bias.shape[0]}, negative_slope={self.negative_slope}, scale={self.scale}"
