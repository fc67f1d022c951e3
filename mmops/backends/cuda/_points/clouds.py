"""Reading points, measuring between them, and finding the clouds of a stack."""

import torch
import triton
import triton.language as tl
from torch import Tensor

# Above every index.
NO_POINT = tl.constexpr(2**31 - 1)


@triton.jit
def load_points(xyz: tl.tensor, at: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Load the rows `at` of `(N, 3)`. A masked point is NaN, and so is nobody's neighbour."""
    row = xyz + at.to(tl.int64) * 3
    nan = float("nan")
    return tl.load(row, mask, nan), tl.load(row + 1, mask, nan), tl.load(row + 2, mask, nan)


@triton.jit
def squared_length(x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tl.tensor:
    """Round as `reference` does, with no fused multiply-add, so that both see the same ties."""
    return x * x + y * y + z * z


@triton.jit
def squared_distances(centres: tl.tuple, points: tl.tuple) -> tl.tensor:
    """Return a tile with a row for each centre and a column for each point."""
    return squared_length(
        centres[0][:, None] - points[0][None, :],
        centres[1][:, None] - points[1][None, :],
        centres[2][:, None] - points[2][None, :],
    )


def cloud_ranges(counts: Tensor, row_counts: Tensor, rows: int, points: int) -> Tensor:
    """Return `(rows, 2)`: where each row's cloud starts and ends. Wrong counts too stay inside the stack."""
    ends = counts.clamp(0, points).cumsum(0).clamp_(max=points)
    ranges = torch.cat([ends.new_zeros(1), ends, ends[-1:]]).unfold(0, 2, 1)
    numbers = torch.arange(rows, device=counts.device)
    return ranges[torch.searchsorted(row_counts.clamp(0, rows).cumsum(0), numbers, right=True)].contiguous()
