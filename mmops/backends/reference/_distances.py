"""Distances between points, and the clouds of a stack."""

from __future__ import annotations

import functools

import torch
from torch import Tensor


def squared_distances(centres: Tensor, points: Tensor) -> Tensor:
    """Take `(..., M, D)` and `(..., N, D)` to `(..., M, N)`.

    Every backend adds the axes in this order, with no fused multiply-add, and so finds the same ties.
    """
    pairs = zip(centres.unbind(-1), points.unbind(-1), strict=True)
    return functools.reduce(torch.add, ((a[..., :, None] - b[..., None, :]).square() for a, b in pairs))


def cloud_of_each_row(counts: Tensor, row_counts: Tensor, rows: int, points: int) -> tuple[Tensor, Tensor]:
    """Return where each row's cloud starts and ends in a stack. Wrong counts give ranges within it too."""
    ends = counts.clamp(0, points).cumsum(0).clamp(max=points)
    bounds = torch.cat([ends.new_zeros(1), ends, ends[-1:]])
    numbers = torch.arange(rows, device=counts.device)
    cloud = torch.searchsorted(row_counts.clamp(0, rows).cumsum(0), numbers, right=True)
    return bounds[cloud], bounds[cloud + 1]
