"""Criss-cross attention (Huang et al., CCNet, 2019)."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from mmops.layout._functions import takes_layouts
from mmops.ops._checks import as_int, check_tensor

__all__ = ["CrissCrossAttention"]


class CrissCrossAttention(nn.Module):
    """Adds to each position of `(N, C, H, W)` maps its attention over its own row and column.

    The attention is scaled by `gamma.scale`, which starts at zero.

    Args:
        in_channels: At least 8, because queries and keys have an eighth as many.
    """

    def __init__(self, in_channels: int) -> None:
        super().__init__()
        self.in_channels = as_int("in_channels", in_channels, 8)
        self.query_conv = nn.Conv2d(self.in_channels, self.in_channels // 8, 1)
        self.key_conv = nn.Conv2d(self.in_channels, self.in_channels // 8, 1)
        self.value_conv = nn.Conv2d(self.in_channels, self.in_channels, 1)
        self.gamma = _Scale()

    @takes_layouts("NCHW", x="NCHW")
    def forward(self, x: Tensor) -> Tensor:
        check_tensor("x", x, ("N", self.in_channels, "H", "W"))
        height, width = x.shape[2:]
        # With channels last a row is a matrix, and so is a column once H and W are swapped.
        pixels = x.contiguous(memory_format=torch.channels_last)
        query, key, value = (
            conv(pixels).movedim(1, 3) for conv in (self.query_conv, self.key_conv, self.value_conv)
        )
        in_row = query @ key.transpose(2, 3)
        in_column = query.transpose(1, 2) @ key.permute(0, 2, 3, 1)
        # A position lies in both its row and its column, and must count once.
        in_column = in_column.masked_fill(torch.eye(height, device=x.device) > 0, -torch.inf)
        weights = torch.cat([in_row, in_column.transpose(1, 2)], dim=3).softmax(dim=3)
        from_row = weights[..., :width] @ value
        from_column = weights[..., width:].transpose(1, 2) @ value.transpose(1, 2)
        return x + self.gamma(from_row + from_column.transpose(1, 2)).movedim(3, 1)


class _Scale(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.scale
