"""Shifting groups of channels in time (Shao et al., Temporal Interlacing Network, 2020)."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from mmops.layout._functions import takes_layouts
from mmops.ops._checks import INTEGER_DTYPES, check_tensor

__all__ = ["TINShift", "tin_shift"]


@takes_layouts("NFC?", input="NFC?", shift="N?")
def tin_shift(input: Tensor, shift: Tensor) -> Tensor:
    """Move each of G equal runs of channels some frames later. Zeros fill in.

    Args:
        input: `(N, frames, C, H * W)`.
        shift: Integers, `(N, G)`. G must divide C, and a negative shift moves earlier.
    """
    check_tensor("input", input, ("N", "frames", "C", "H * W"))
    check_tensor("shift", shift, (input.shape[0], "G"), dtypes=INTEGER_DTYPES, beside=input)
    (clips, frames, channels, pixels), groups = input.shape, shift.shape[1]
    if groups == 0 or channels % groups != 0:
        raise ValueError(
            f"shift must have a number of columns that divides the {channels} channels, got {groups}"
        )
    # Each run of one frame is a row, so that whole rows are copied.
    rows = torch.arange(clips * frames * groups, device=input.device).view(clips, frames, groups)
    steps = shift.long().clamp(-frames, frames)[:, None]
    source = torch.arange(frames, device=input.device)[:, None] - steps
    outside = (source < 0) | (source >= frames)
    runs = input.reshape(clips * frames * groups, channels // groups * pixels)
    moved = runs.index_select(0, (rows - steps * groups).masked_fill(outside, 0).flatten())
    return moved.masked_fill_(outside.reshape(-1, 1), 0).view(input.shape)


class TINShift(nn.Module):
    """`tin_shift` as a Module."""

    def forward(self, input: Tensor, shift: Tensor) -> Tensor:
        return tin_shift(input, shift)
