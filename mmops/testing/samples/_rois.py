"""Regions of interest and error inputs that the pooling ops share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import inf, nan
from typing import Any

import torch
from torch import Tensor

from mmops.testing.sample import ErrorInput, Make

# For two 7x9 maps.
INSIDE = [[1, 0.7, 1.2, 7.1, 5.3], [0, 2.3, 0.9, 4.4, 2.6], [1, 1.6, 2.2, 6.3, 4.9]]
OVER_THE_BORDER = [[0, -3.3, -2.6, 3.2, 2.7], [1, 5.4, 3.7, 12.1, 9.9], [0, 20.0, 20.0, 24.0, 23.0]]
DEGENERATE = [[0, 3.2, 2.1, 3.2, 2.1], [1, 6.1, 5.2, 1.3, 0.6], [1, 2.2, 1.3, 2.4, 5.6]]
NOT_FINITE = [[0, nan, 1, 4, 4], INSIDE[0], [1, 1, 1, inf, 4], [0, 1, 1, 4, -inf]]
HUGE = [[0, -1e30, -1e30, 1e30, 1e30], INSIDE[1], [1, 0.3, 0.2, 1e30, 4.1], [1, -40.3, -90.2, 300.4, 70.1]]
BAD_BATCH_INDEX = [INSIDE[0], [2, 1, 1, 4, 4], [-1, 1, 1, 4, 4]]


def maps(make: Make, channels: int = 3) -> Tensor:
    return make.feature(make.normal(2, channels, 7, 9))


def many(make: Make) -> tuple[Tensor, Tensor]:
    """Three maps, and hundreds of RoIs over them and their borders."""
    corners = make.uniform(310, 2, low=-3, high=26)
    rois = [make.uniform(310, 1, high=3).floor(), corners, corners + make.uniform(310, 2, low=0.5, high=9)]
    return make.feature(make.normal(3, 19, 29, 33)), make.coordinate(torch.cat(rois, dim=1))


def crowded(make: Make) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yield a name, maps of 70 channels and 36 RoIs that cover them several times, in each memory format."""
    corners = make.uniform(32, 2, low=-2, high=8)
    rows = [make.uniform(32, 1, high=2).floor(), corners, corners + make.uniform(32, 2, low=0.5, high=5)]
    spread = torch.cat(rows, dim=1) * torch.tensor([1, 4, 1.5, 4, 1.5])
    rois = torch.cat([spread, torch.tensor([*DEGENERATE, NOT_FINITE[0]])])
    input = make.feature(make.normal(2, 70, 13, 41))  # Its last row crosses pixel 512, where a copy may stop.
    yield "crowded", input, make.coordinate(rois)
    yield "crowded, channels last", input.contiguous(memory_format=torch.channels_last), make.coordinate(rois)


def counting_map(make: Make) -> Tensor:
    return make.feature(torch.arange(1, 17).view(1, 1, 4, 4))


def ones_then_nan_rows() -> Tensor:
    """The pooling of a map of ones over `BAD_BATCH_INDEX`, to 2x2, on an accelerator."""
    return torch.tensor([1, nan, nan]).view(3, 1, 1, 1).expand(3, 3, 2, 2)


def pooling_errors(make: Make, call: Callable[..., tuple[Any, ...]]) -> Iterator[ErrorInput]:
    """Yield what every pooling op refuses. `call(input, rois, output_size)` orders its arguments."""
    input, rois = maps(make), make.coordinate(INSIDE)
    yield ErrorInput(
        "input rank", call(input[0], rois, 2), ValueError, r"input .*\(N, C, H, W\), got \(3, 7, 9\)"
    )
    yield ErrorInput(
        "input dtype", call(input.long(), rois, 2), TypeError, "input .*float32.*got torch.int64"
    )
    yield ErrorInput(
        "rois columns", call(input, rois[:, 1:], 2), ValueError, r"rois .*\(K, 5\), got \(3, 4\)"
    )
    yield ErrorInput("rois type", call(input, INSIDE, 2), TypeError, "rois must be a tensor, got list")
    elsewhere = torch.empty(3, 5, device="meta")
    yield ErrorInput(
        "rois device", call(input, elsewhere, 2), ValueError, "rois must be on device .*got meta"
    )
    yield ErrorInput("no bins", call(input, rois, 0), ValueError, "output_size must be at least 1, got 0")
    yield ErrorInput(
        "many bins", call(input, rois, (2, 10**9)), ValueError, "output_size must be at most 1024"
    )
    yield ErrorInput("three sizes", call(input, rois, (2, 2, 2)), ValueError, "output_size .* pair")
    yield ErrorInput(
        "half a bin", call(input, rois, 2.5), TypeError, "output_size must be an integer, got 2.5"
    )
    yield ErrorInput("NaN scale", (*call(input, rois, 2), nan), ValueError, "spatial_scale must be finite")
