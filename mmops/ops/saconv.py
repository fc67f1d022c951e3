"""Switchable atrous convolution (Qiao et al., DetectoRS, 2021)."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from mmops.layout._functions import takes_layouts
from mmops.ops._checks import as_bool, as_pair, check_tensor
from mmops.ops._deform_conv import Size, zero_parameters
from mmops.ops.deform_conv import deform_conv2d

__all__ = ["SAConv2d"]

_ATROUS_RATE = 3


def _mean_and_deviation(weight: Tensor) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(weight, dim=(1, 2, 3), keepdim=True)
    return mean, (variance + 1e-5).sqrt()


class SAConv2d(nn.Conv2d):
    """Blends a convolution with one of three times its dilation, by a switch predicted at each position.

    It takes the arguments of `nn.Conv2d`. The weight is standardised, then scaled by `weight_gamma` and
    moved by `weight_beta`. A checkpoint of a plain convolution, which lacks those, sets them so that its
    weight acts as it did. As in mmcv, `bias` is stored but does not change the result.

    Args:
        use_deform: Make both convolutions deformable.
    """

    weight_gamma: Tensor
    weight_beta: Tensor

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        use_deform: bool = False,
    ) -> None:
        size, stride = as_pair("kernel_size", kernel_size, 1), as_pair("stride", stride, 1)
        padding, dilation = as_pair("padding", padding, 0), as_pair("dilation", dilation, 1)
        super().__init__(in_channels, out_channels, size, stride, padding, dilation, groups, bias)
        self.use_deform = as_bool("use_deform", use_deform)
        self.register_buffer("weight_gamma", torch.ones(out_channels, 1, 1, 1))
        self.register_buffer("weight_beta", torch.zeros(out_channels, 1, 1, 1))
        self.switch = nn.Conv2d(in_channels, 1, 1, stride)
        self.weight_diff = nn.Parameter(torch.empty_like(self.weight))
        self.pre_context = nn.Conv2d(in_channels, in_channels, 1)
        self.post_context = nn.Conv2d(out_channels, out_channels, 1)
        if self.use_deform:
            self.offset_s = nn.Conv2d(in_channels, 2 * size[0] * size[1], 3, stride, 1)
            self.offset_l = nn.Conv2d(in_channels, 2 * size[0] * size[1], 3, stride, 1)
        self.init_weights()

    def init_weights(self) -> None:
        """Start as the first convolution alone, so that pretrained weights can be used."""
        zero_parameters(*self.children())
        nn.init.zeros_(self.weight_diff)
        nn.init.ones_(self.switch.get_parameter("bias"))

    @takes_layouts("NCHW", x="NCHW")
    def forward(self, x: Tensor) -> Tensor:
        check_tensor("x", x, ("N", self.in_channels, "H", "W"))
        x = x + self.pre_context(x.mean((2, 3), keepdim=True))
        mode = (
            "reflect" if x.shape[2] > 2 and x.shape[3] > 2 else "replicate"
        )  # Too small a map has no mirror.
        smoothed = nn.functional.avg_pool2d(nn.functional.pad(x, (2, 2, 2, 2), mode), 5, stride=1)
        weight = self._get_weight(self.weight)
        offsets = (self.offset_s(smoothed), self.offset_l(smoothed)) if self.use_deform else (None, None)
        near = self._convolve(x, offsets[0], weight, 1)
        far = self._convolve(x, offsets[1], weight + self.weight_diff, _ATROUS_RATE)
        switch = self.switch(smoothed)
        output = switch * near + (1 - switch) * far
        context = self.post_context(output.mean((2, 3), keepdim=True))
        if self.bias is not None:  # With no gradient at all, DistributedDataParallel would wait for it.
            context = context + 0 * self.bias.to(context.dtype)[:, None, None]
        return output + context

    def _get_weight(self, weight: Tensor) -> Tensor:
        """Standardize a weight. Subclasses call this by the name that it has in mmcv."""
        mean, deviation = _mean_and_deviation(weight)
        return (weight - mean) / deviation * self.weight_gamma + self.weight_beta

    def _convolve(self, x: Tensor, offset: Tensor | None, weight: Tensor, rate: int) -> Tensor:
        padding = [rate * int(each) for each in self.padding]
        dilation = [rate * each for each in self.dilation]
        if offset is None:
            return nn.functional.conv2d(x, weight, None, self.stride, padding, dilation, self.groups)
        return deform_conv2d(x, offset, weight, self.stride, padding, dilation, self.groups)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if f"{prefix}weight" in state_dict and f"{prefix}weight_gamma" not in state_dict:
            mean, deviation = _mean_and_deviation(state_dict[f"{prefix}weight"].detach())
            state_dict = {**state_dict, f"{prefix}weight_beta": mean, f"{prefix}weight_gamma": deviation}
        super()._load_from_state_dict(state_dict, prefix, *args)
