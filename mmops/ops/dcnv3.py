"""DCNv3 (Wang et al., InternImage, 2023)."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from mmops.layout._functions import takes_layouts
from mmops.ops._checks import as_choice, check_tensor
from mmops.ops._dcn_layer import DCNLayer, reset_linear_layers
from mmops.ops._dcn_window import Size, as_window, count_points, dcnv3_as_attention
from mmops.ops.multi_scale_deform_attn import MultiScaleDeformableAttnFunction

__all__ = ["DCNv3", "dcnv3"]

_ACTIVATIONS = {"GELU": nn.GELU, "ReLU": nn.ReLU, "SiLU": nn.SiLU}


@takes_layouts("NHWC", input="NHWC", offset="NHWC", mask="NHWC")
def dcnv3(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    kernel_size: Size = 3,
    stride: Size = 1,
    padding: Size = 1,
    dilation: Size = 1,
    groups: int = 1,
    offset_scale: float = 1.0,
    remove_center: bool = False,
) -> Tensor:
    """Sum, for each group of channels, weighted bilinear samples from a window whose points are moved.

    The points run down each column of the window in turn, and the map is padded with zeros. It runs on the
    kernels of deformable attention.

    Args:
        input: `(N, H, W, C)`, with channels last.
        offset: `(N, H_out, W_out, groups * points * 2)`: x and y of each point, in pixels.
        mask: `(N, H_out, W_out, groups * points)`: each point's weight, used as it is.
        kernel_size: An int or (height, width), as are `stride`, `padding` and `dilation`.
        groups: Each has its own offsets and weights for `C / groups` channels.
        offset_scale: Multiplies the offsets, and the points' distances from the window's center.
        remove_center: Whether the window lacks its middle point.

    Returns:
        `(N, H_out, W_out, C)`, in the dtype of `input`.
    """
    window = as_window(kernel_size, stride, padding, dilation, groups, offset_scale, remove_center)
    attended = MultiScaleDeformableAttnFunction.apply(*dcnv3_as_attention(input, offset, mask, window))
    return attended.unflatten(1, (offset.shape[1], offset.shape[2]))


class DCNv3(DCNLayer):
    """InternImage's layer on `(N, H, W, channels)` maps, with its arguments and state-dict keys.

    Args:
        channels: A multiple of `group`.
        kernel_size: The side of the window.
        dw_kernel_size: Of the depthwise convolution that offsets and weights are predicted from.
            Default: `kernel_size`.
        stride: Must be 1, and `pad` must keep the map's size.
        act_layer: `"GELU"`, `"ReLU"` or `"SiLU"`, after that convolution.
        norm_layer: `"LN"` or `"BN"`, between the two.
        center_feature_scale: Whether a learnt gate mixes each pixel's own value into its result.
        remove_center: Whether the window lacks its middle point.
    """

    def __init__(
        self,
        channels: int = 64,
        kernel_size: int = 3,
        dw_kernel_size: int | None = None,
        stride: int = 1,
        pad: int = 1,
        dilation: int = 1,
        group: int = 4,
        offset_scale: float = 1.0,
        act_layer: str = "GELU",
        norm_layer: str = "LN",
        center_feature_scale: bool = False,
        remove_center: bool = False,
    ) -> None:
        super().__init__(
            channels,
            kernel_size,
            stride,
            pad,
            dilation,
            group,
            offset_scale,
            center_feature_scale,
            remove_center,
        )
        self.dw_kernel_size = self.kernel_size if dw_kernel_size is None else dw_kernel_size
        if as_choice("norm_layer", norm_layer, ("LN", "BN")) == "LN":
            norm = nn.Sequential(_ChannelsLast(), nn.LayerNorm(self.channels, eps=1e-6))
        else:
            norm = nn.Sequential(nn.BatchNorm2d(self.channels), _ChannelsLast())
        activation = _ACTIVATIONS[as_choice("act_layer", act_layer, list(_ACTIVATIONS))]()
        self.dw_conv = nn.Sequential(self._depthwise(self.dw_kernel_size), norm, activation)
        samples = self.group * count_points(self._window())
        self.offset = nn.Linear(self.channels, 2 * samples)
        self.mask = nn.Linear(self.channels, samples)
        self.input_proj = nn.Linear(self.channels, self.channels)
        self.output_proj = nn.Linear(self.channels, self.channels)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        """InternImage calls it by this name."""
        reset_linear_layers([self.offset, self.mask], [self.input_proj, self.output_proj])

    @takes_layouts("NHWC", input="NHWC")
    def forward(self, input: Tensor) -> Tensor:
        check_tensor("input", input, ("N", "H", "W", self.channels))
        value, query = self.input_proj(input), self.dw_conv(input.permute(0, 3, 1, 2))
        logits = self.mask(query).unflatten(3, (self.group, self.mask.out_features // self.group))
        mask = logits.softmax(4, dtype=torch.promote_types(logits.dtype, torch.float32)).flatten(3)
        sampled = dcnv3(value, self.offset(query), mask, *self._window())
        return self.output_proj(self._gated(sampled, value, query))


class _ChannelsLast(nn.Module):
    def forward(self, maps: Tensor) -> Tensor:
        return maps.permute(0, 2, 3, 1)
