"""Clouds and 3D boxes that the samples of several ops share."""

from math import inf, nan, pi

import torch
from torch import Tensor

from mmops.testing.sample import Make

# From 0 to 4 along x, 0 to 2 along y, and 1 to 3 along z.
UPRIGHT = [2, 1, 1, 4, 2, 2, 0]
# On the bottom and the top of `UPRIGHT`, which are inside; on its four sides; under it and over it.
ON_FACES = [[1, 1, 1], [3, 0.5, 3], [0, 1, 2], [4, 1, 2], [2, 0, 2], [2, 2, 2], [2, 1, 0.75], [2, 1, 3.25]]
POINTS_NOT_FINITE = [[nan, 1, 2], [2, nan, 2], [2, 1, nan], [inf, 1, 2], [2, -inf, 2], [2, 1, inf]]
BOXES_THAT_HOLD_NOTHING = [
    [nan, 1, 1, 4, 2, 2, 0],
    [2, 1, 1, inf, 2, 2, 0],
    [2, 1, 1, 4, 2, inf, 0],
    [2, 1, 1, 4, 2, 2, inf],
    [2, 1, 1, -4, -2, 2, 0],
    [2, 1, 3, 4, 2, -2, 0],
    [2, 1, 1, 0, 2, 2, 0],
]


def scene(make: Make, batch: int, points: int, boxes: int, reach: float = 3) -> tuple[Tensor, Tensor]:
    """Return clouds `(B, N, 3)`, and boxes `(B, T, 7)` that overlap and each hold some of the points."""
    centres = make.uniform(batch, boxes, 2, low=-reach, high=reach) * 0.7
    bottoms, sides = (
        make.uniform(batch, boxes, 1, low=-1, high=0),
        make.uniform(batch, boxes, 3, low=1, high=4),
    )
    yaws = make.uniform(batch, boxes, 1, low=-pi, high=pi)
    clouds = make.uniform(batch, points, 3, low=-1) * torch.tensor([reach, reach, 1.5])
    return make.coordinate(clouds), make.coordinate(torch.cat([centres, bottoms, sides, yaws], dim=2))
