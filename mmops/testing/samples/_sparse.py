"""Sites and rulebooks for the sparse ops' samples."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from mmops.testing.sample import Make


def sites(make: Make, count: int, batch_size: int, shape: Sequence[int]) -> Tensor:
    """Draw distinct sites, in no order."""
    sizes = [batch_size, *shape]
    cells = torch.randperm(math.prod(sizes), generator=make.generator)[:count]
    columns = [cells // math.prod(sizes[axis + 1 :]) % size for axis, size in enumerate(sizes)]
    return make.index(torch.stack(columns, 1), torch.int32)


def links(make: Make, taps: int, in_rows: int, out_rows: int, share: float = 0.6) -> tuple[Tensor, Tensor]:
    """Draw `sources` and `targets` in which each tap links up to `share` of the rows of the shorter side.

    As in any rulebook, no two taps link the same two rows.
    """
    sources, targets = torch.full((taps, out_rows), -1), torch.full((taps, in_rows), -1)
    in_order, out_order = (torch.randperm(rows, generator=make.generator) for rows in (in_rows, out_rows))
    most = min(in_rows, out_rows)
    for tap in range(taps):
        places = torch.randperm(most, generator=make.generator)[: round(most * share * (taps - tap) / taps)]
        inputs, outputs = in_order[(places + tap) % in_rows], out_order[places]
        sources[tap, outputs], targets[tap, inputs] = inputs, outputs
    return make.index(sources, torch.int32), make.index(targets, torch.int32)
