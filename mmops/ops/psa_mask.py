"""The masks of point-wise spatial attention (Zhao et al., PSANet, 2018)."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mmops.layout._functions import takes_layouts
from mmops.ops._checks import as_choice, as_pair, check_tensor

__all__ = ["PSAMask"]


class PSAMask(nn.Module):
    """Lay the mask that each position predicts over the map, centred on that position.

    Takes `(N, mask height * mask width, H, W)` and gives `(N, H * W, H, W)`, with zeros beyond a mask.

    Args:
        psa_type: With "collect" a position's mask runs along the channels, at that position. With
            "distribute" it is the plane of that position's channel.
        mask_size: An int or `(h, w)`. None means `(2H - 1, 2W - 1)`, which covers the map from anywhere.
    """

    def __init__(self, psa_type: str, mask_size: int | Sequence[int] | None = None) -> None:
        super().__init__()
        self.psa_type = as_choice("psa_type", psa_type, ("collect", "distribute"))
        self.mask_size = None if mask_size is None else as_pair("mask_size", mask_size, 1)

    @property
    def psa_type_enum(self) -> int:
        return int(self.psa_type == "distribute")

    @takes_layouts("NCHW", input="NCHW")
    def forward(self, input: Tensor) -> Tensor:
        check_tensor("input", input, ("N", "C", "H", "W"))
        images, _, height, width = input.shape
        mask_height, mask_width = 2 * height - 1, 2 * width - 1
        if self.mask_size is not None:
            mask_height, mask_width = as_pair("mask_size", self.mask_size, 1)  # mmcv pickles it as given.
        check_tensor("input", input, ("N", mask_height * mask_width, "H", "W"))
        rows, row_outside = self._cells(height, mask_height, input.device)
        columns, column_outside = self._cells(width, mask_width, input.device)
        positions = height * width
        channels = (rows[:, None, :, None] * mask_width + columns[:, None]).reshape(positions, positions)
        outside = (row_outside[:, None, :, None] | column_outside[:, None]).reshape(positions, positions)
        masks, dim = (
            (input.flatten(2), 1) if self.psa_type == "collect" else (input.flatten(2).transpose(1, 2), 2)
        )
        placed = masks.gather(dim, channels.expand(images, -1, -1)).masked_fill_(outside, 0)
        return placed.view(images, positions, height, width)

    def _cells(self, size: int, mask_size: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """For each pair of positions along an axis, return the mask's cell, and whether there is none."""
        positions = torch.arange(size, device=device)
        distance = positions[:, None] - positions
        cells = (distance if self.psa_type == "collect" else -distance) + (mask_size - 1) // 2
        return cells.clamp(0, mask_size - 1), (cells < 0) | (cells >= mask_size)

    def extra_repr(self) -> str:
        return f"psa_type={self.psa_type}, mask_size={self.mask_size}"
