"""What the Modules of DCNv3 and DCNv4 share."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from mmops.ops._checks import as_bool, as_int
from mmops.ops._dcn_window import Window, as_window


class DCNLayer(nn.Module):
    """Holds the options under the originals' names, and the gate of `center_feature_scale`."""

    def __init__(
        self,
        channels: int,
        kernel_size: int,
        stride: int,
        pad: int,
        dilation: int,
        group: int,
        offset_scale: float,
        center_feature_scale: bool,
        remove_center: bool,
    ) -> None:
        super().__init__()
        self.channels, self.group = as_int("channels", channels, 1), as_int("group", group, 1)
        self.kernel_size, self.stride = as_int("kernel_size", kernel_size, 1), as_int("stride", stride, 1)
        self.pad, self.dilation = as_int("pad", pad, 0), as_int("dilation", dilation, 1)
        self.offset_scale, self.remove_center = offset_scale, as_bool("remove_center", remove_center)
        self.center_feature_scale = as_bool("center_feature_scale", center_feature_scale)
        if self.channels % self.group:
            raise ValueError(f"channels must be a multiple of group, {self.group}, got {self.channels}")
        if self.stride != 1 or 2 * self.pad != self.dilation * (self.kernel_size - 1):
            raise ValueError(
                "the layer predicts offsets for every input pixel, so stride must be 1 and pad must be "
                f"dilation * (kernel_size - 1) / 2, got stride {stride}, pad {pad}, dilation {dilation} and "
                f"kernel_size {kernel_size}"
            )
        self.group_channels = self.channels // self.group
        if self.center_feature_scale:
            self.center_feature_scale_proj_weight = nn.Parameter(torch.zeros(self.group, self.channels))
            self.center_feature_scale_proj_bias = nn.Parameter(torch.zeros(self.group))

    def _window(self) -> Window:
        sizes = self.kernel_size, self.stride, self.pad, self.dilation
        return as_window(*sizes, self.group, self.offset_scale, self.remove_center)

    def _depthwise(self, size: int) -> nn.Conv2d:
        if as_int("dw_kernel_size", size, 1) % 2 == 0:
            raise ValueError(f"dw_kernel_size must be odd, got {size}")
        return nn.Conv2d(self.channels, self.channels, size, padding=size // 2, groups=self.channels)

    def _gated(self, sampled: Tensor, value: Tensor, query: Tensor) -> Tensor:
        """Let each group keep a share, which `query` sets, of the pixel's own value."""
        if not self.center_feature_scale:
            return sampled
        weight, bias = self.center_feature_scale_proj_weight, self.center_feature_scale_proj_bias
        share = nn.functional.linear(query, weight, bias).sigmoid().unsqueeze(-1)
        sampled, value = (each.unflatten(-1, (self.group, self.group_channels)) for each in (sampled, value))
        return torch.addcmul(sampled, share, value - sampled).flatten(-2)

    def extra_repr(self) -> str:
        return f"{self.channels}, kernel_size={self.kernel_size}, group={self.group}"


@torch.no_grad()
def reset_linear_layers(predictors: list[nn.Linear], projections: list[nn.Linear]) -> None:
    """The layers that predict offsets and weights start at zero, and so does every bias."""
    for layer in predictors:
        layer.weight.zero_()
    for layer in projections:
        nn.init.xavier_uniform_(layer.weight)
    for layer in predictors + projections:
        if layer.bias is not None:
            layer.bias.zero_()
