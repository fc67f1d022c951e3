"""What makes the sites of a sparse tensor valid.

A kernel that sorts sites finds a bad one at no cost, and then calls `check_sites` for the words.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def cells_of(indices: Tensor, spatial_shape: Sequence[int]) -> Tensor:
    """Number each site's cell within its sample, in row-major order."""
    cells = indices[:, 1].long()
    for axis in range(1, len(spatial_shape)):
        cells = cells * spatial_shape[axis] + indices[:, axis + 1]
    return cells


def check_sites(indices: Tensor, batch_size: int, spatial_shape: Sequence[int]) -> None:
    """Raise, naming the row, if a site lies outside the grid or repeats another."""
    outside = (
        (indices < 0) | (indices >= torch.tensor([batch_size, *spatial_shape], device=indices.device))
    ).any(1)
    if outside.any():
        row = int(outside.nonzero()[0])
        raise ValueError(
            f"row {row} of indices, {indices[row].tolist()}, is outside the grid: "
            f"batch_size is {batch_size} and spatial_shape {list(spatial_shape)}"
        )
    keys = indices[:, 0].long() * math.prod(spatial_shape) + cells_of(indices, spatial_shape)
    keys, rows = keys.sort(stable=True)
    repeats = (keys[1:] == keys[:-1]).nonzero()[:, 0]
    if len(repeats):
        place = repeats[rows[repeats + 1].argmin()]
        first, row = int(rows[place]), int(rows[place + 1])
        raise ValueError(f"row {row} of indices, {indices[row].tolist()}, repeats row {first}")
