"""Reading a rulebook's `sources`."""

import torch
from torch import Tensor


def pairs_of_tap(tap_sources: Tensor, in_rows: int) -> tuple[Tensor, Tensor]:
    """Return the input rows and the output rows that one tap links."""
    outputs = ((tap_sources >= 0) & (tap_sources < in_rows)).nonzero()[:, 0]
    return tap_sources[outputs].long(), outputs


def blank_output(sources: Tensor, in_rows: int, channels: int, dtype: torch.dtype) -> Tensor:
    """Return zeros, with NaN in each row that names an input past the last."""
    zeros = torch.zeros(sources.shape[1], channels, dtype=dtype, device=sources.device)
    return zeros.masked_fill((sources >= in_rows).any(0)[:, None], torch.nan)
