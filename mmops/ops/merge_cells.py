"""Cells that merge two feature maps (Ghiasi et al., NAS-FPN, 2019; Wang et al., NAS-FCOS, 2020)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmops.layout._functions import takes_layouts
from mmops.ops._checks import as_bool, as_choice, as_int, as_map_size, check_tensor
from mmops.ops._conv_block import Config, ConvBlock

__all__ = ["BaseMergeCell", "ConcatCell", "GlobalPoolingCell", "SumCell"]

_OUT_CONV = {"groups": 1, "kernel_size": 3, "padding": 1, "bias": True}


class BaseMergeCell(nn.Module):
    """Brings two maps to one size, merges them with a subclass's `_binary_op`, and convolves the result.

    A layer's config is a dict of its options and its `type`: a class, a usual name such as "BN", "GN" or
    "DCNv2", or any name in mmengine's registry.

    Args:
        fused_channels: The channels of the merged map.
        out_channels: The channels of the result, and of an input that is convolved.
        with_out_conv: Convolve the merged map.
        out_conv_cfg: The options of that convolution.
        out_norm_cfg: The norm that goes with it.
        out_conv_order: The order of "conv", "norm" and "act", which is a ReLU.
        with_input1_conv: First give `x1` a 3x3 convolution, a norm and a ReLU.
        with_input2_conv: The same for `x2`.
        input_conv_cfg: The layer of those convolutions.
        input_norm_cfg: The norm that goes with them.
        upsample_mode: "nearest" or "bilinear", for a map that must grow. One that must shrink is max-pooled.
    """

    def __init__(
        self,
        fused_channels: int | None = 256,
        out_channels: int | None = 256,
        with_out_conv: bool = True,
        out_conv_cfg: Config = _OUT_CONV,
        out_norm_cfg: Config | None = None,
        out_conv_order: Sequence[str] = ("act", "conv", "norm"),
        with_input1_conv: bool = False,
        with_input2_conv: bool = False,
        input_conv_cfg: Config | None = None,
        input_norm_cfg: Config | None = None,
        upsample_mode: str = "nearest",
    ) -> None:
        super().__init__()
        self.with_out_conv = as_bool("with_out_conv", with_out_conv)
        self.with_input1_conv = as_bool("with_input1_conv", with_input1_conv)
        self.with_input2_conv = as_bool("with_input2_conv", with_input2_conv)
        self.upsample_mode = as_choice("upsample_mode", upsample_mode, ("nearest", "bilinear"))

        def block(in_channels: int | None, **options: Any) -> ConvBlock:
            channels = as_int("out_channels", out_channels, 1)
            return ConvBlock(as_int("in_channels", in_channels, 1), channels, **options)

        if self.with_out_conv:
            self.out_conv = block(fused_channels, order=out_conv_order, norm_cfg=out_norm_cfg, **out_conv_cfg)
        self.input1_conv, self.input2_conv = (
            block(out_channels, conv_cfg=input_conv_cfg, norm_cfg=input_norm_cfg, **_OUT_CONV)
            if wanted
            else nn.Identity()
            for wanted in (self.with_input1_conv, self.with_input2_conv)
        )

    @takes_layouts("NCHW", x1="NCHW", x2="NCHW")
    def forward(self, x1: Tensor, x2: Tensor, out_size: int | Sequence[int] | None = None) -> Tensor:
        """Merge two `(N, C, H, W)` maps at `out_size`, which by default is the size of the taller."""
        check_tensor("x1", x1, ("N", "C", "H", "W"))
        check_tensor("x2", x2, (x1.shape[0], x1.shape[1], "H", "W"), beside=x1)
        if out_size is None:
            out_size = x2.shape[2:] if _is_smaller(x1, x2.shape[2:]) else x1.shape[2:]
        size = as_map_size("out_size", out_size)
        merged = self._binary_op(
            self._resize(self.input1_conv(x1), size), self._resize(self.input2_conv(x2), size)
        )
        return self.out_conv(merged) if self.with_out_conv else merged

    def _binary_op(self, x1: Tensor, x2: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define _binary_op, which merges two maps")

    def _resize(self, x: Tensor, size: tuple[int, int]) -> Tensor:
        height, width = x.shape[2:]
        if height == size[0] and width == size[1]:
            return x
        if _is_smaller(x, size):
            return F.interpolate(x, size=size, mode=self.upsample_mode)
        # Zeros on both sides make the map a whole number of windows.
        rows, columns = -height % size[0], -width % size[1]
        if rows or columns:
            x = F.pad(x, (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2))
        return F.max_pool2d(x, (x.shape[2] // size[0], x.shape[3] // size[1]))


class SumCell(BaseMergeCell):
    """Adds the maps. `kwargs` go to `BaseMergeCell`."""

    def __init__(self, in_channels: int, out_channels: int, **kwargs: Any) -> None:
        super().__init__(in_channels, out_channels, **kwargs)

    def _binary_op(self, x1: Tensor, x2: Tensor) -> Tensor:
        return x1 + x2


class ConcatCell(BaseMergeCell):
    """Joins the maps' channels. `kwargs` go to `BaseMergeCell`."""

    def __init__(self, in_channels: int, out_channels: int, **kwargs: Any) -> None:
        super().__init__(2 * as_int("in_channels", in_channels, 1), out_channels, **kwargs)

    def _binary_op(self, x1: Tensor, x2: Tensor) -> Tensor:
        return torch.cat([x1, x2], dim=1)


class GlobalPoolingCell(BaseMergeCell):
    """Adds `x1` to `x2`, gated by the sigmoid of `x2`'s channel means. `kwargs` go to `BaseMergeCell`."""

    def __init__(
        self, in_channels: int | None = None, out_channels: int | None = None, **kwargs: Any
    ) -> None:
        super().__init__(in_channels, out_channels, **kwargs)
        self.global_pool = nn.AdaptiveAvgPool2d(1)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._modules.setdefault("global_pool", nn.AdaptiveAvgPool2d(1))  # Older pickles have none.

    def _binary_op(self, x1: Tensor, x2: Tensor) -> Tensor:
        return x2 + self.global_pool(x2).sigmoid() * x1


def _is_smaller(x: Tensor, size: Sequence[int]) -> bool:
    """Compare heights, and widths only if those are equal."""
    return x.shape[2] < size[0] or (x.shape[2] == size[0] and x.shape[3] < size[1])
