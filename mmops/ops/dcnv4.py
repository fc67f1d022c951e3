"""DCNv4 (Xiong et al., Efficient Deformable ConvNets, 2024)."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor, nn

from mmops.layout._functions import takes_layouts
from mmops.ops._checks import as_bool, as_map_size, check_tensor
from mmops.ops._dcn_layer import DCNLayer, reset_linear_layers
from mmops.ops._dcn_window import Size, as_window, count_points, dcnv4_as_attention
from mmops.ops.multi_scale_deform_attn import MultiScaleDeformableAttnFunction

__all__ = ["DCNv4", "dcnv4"]


@takes_layouts("NHWC", input="NHWC", offset_mask="NHWC")
def dcnv4(
    input: Tensor,
    offset_mask: Tensor,
    kernel_size: Size = 3,
    stride: Size = 1,
    padding: Size = 1,
    dilation: Size = 1,
    groups: int = 1,
    offset_scale: float = 1.0,
    remove_center: bool = False,
    softmax: bool = False,
) -> Tensor:
    """`dcnv3`, with the offsets and weights in one tensor.

    Args:
        input: `(N, H, W, C)`, with channels last.
        offset_mask: `(N, H_out, W_out, entries)`. For each group in turn, the x and y of every point, and
            then every point's weight. Entries after the first `groups * points * 3` are ignored.
        softmax: Whether a group's weights go through a softmax first.

    Returns:
        `(N, H_out, W_out, C)`, in the dtype of `input`.
    """
    window = as_window(kernel_size, stride, padding, dilation, groups, offset_scale, remove_center)
    attended = MultiScaleDeformableAttnFunction.apply(
        *dcnv4_as_attention(input, offset_mask, window, softmax)
    )
    return attended.unflatten(1, (offset_mask.shape[1], offset_mask.shape[2]))


class DCNv4(DCNLayer):
    """FlashInternImage's layer on flattened maps, with its arguments and state-dict keys.

    Args:
        channels: A multiple of `group`.
        kernel_size: The side of the window.
        stride: Must be 1, and `pad` must keep the map's size.
        dw_kernel_size: Of a depthwise convolution before the offsets and weights are predicted, if any.
        center_feature_scale: Whether a learnt gate mixes each pixel's own value into its result.
        remove_center: Whether the window lacks its middle point.
        output_bias: Whether the output projection has a bias.
        without_pointwise: Whether to leave out the projections of the value and the output.
        **kwargs: Ignored, as in the original, whose callers pass the options of `DCNv3` too.
    """

    def __init__(
        self,
        channels: int = 64,
        kernel_size: int = 3,
        stride: int = 1,
        pad: int = 1,
        dilation: int = 1,
        group: int = 4,
        offset_scale: float = 1.0,
        dw_kernel_size: int | None = None,
        center_feature_scale: bool = False,
        remove_center: bool = False,
        output_bias: bool = True,
        without_pointwise: bool = False,
        **kwargs: object,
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
        self.dw_kernel_size = dw_kernel_size
        self.without_pointwise = as_bool("without_pointwise", without_pointwise)
        if dw_kernel_size is not None:
            self.offset_mask_dw = self._depthwise(dw_kernel_size)
        entries = 3 * self.group * count_points(self._window())
        self.offset_mask = nn.Linear(self.channels, 8 * math.ceil(entries / 8))  # As checkpoints have it.
        if not self.without_pointwise:
            self.value_proj = nn.Linear(self.channels, self.channels)
            self.output_proj = nn.Linear(self.channels, self.channels, as_bool("output_bias", output_bias))
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        """FlashInternImage calls it by this name."""
        projections = [] if self.without_pointwise else [self.value_proj, self.output_proj]
        reset_linear_layers([self.offset_mask], projections)

    @takes_layouts("N?C", input="N?C")
    def forward(self, input: Tensor, shape: Sequence[int] | None = None) -> Tensor:
        """Return a tensor in the shape of `input`.

        Args:
            input: `(N, H * W, channels)`.
            shape: `(H, W)`. By default the map is square.
        """
        check_tensor("input", input, ("N", "H * W", self.channels))
        length = input.shape[1]
        height, width = as_map_size("shape", int(length**0.5) if shape is None else shape)
        if height * width != length:
            raise ValueError(f"shape must be the (H, W) of the {length} pixels of input, got {shape}")
        query = maps = input.unflatten(1, (height, width))
        if self.dw_kernel_size is not None:
            query = self.offset_mask_dw(maps.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        value = maps if self.without_pointwise else self.value_proj(maps)
        sampled = dcnv4(value, self.offset_mask(query), *self._window())
        output = self._gated(sampled, value, sampled).flatten(1, 2)
        return output if self.without_pointwise else self.output_proj(output)
