"""Clouds that the samples of several ops share."""

from math import inf, nan

import torch
from torch import Tensor

from mmops.testing.sample import Make


def cloud(make: Make, *shape: int) -> Tensor:
    """Points in the unit cube."""
    return make.coordinate(make.uniform(*shape, 3))


def lattice(make: Make, *shape: int, side: int = 4) -> Tensor:
    """Points with whole coordinates: many coincide, and many more are equally far from each other."""
    return make.coordinate(make.uniform(*shape, 3, high=side).floor(), make.dtype)


def along_x(make: Make, *positions: float) -> Tensor:
    """One cloud on the x axis."""
    return make.coordinate([[[x, 0, 0] for x in positions]])


def diverged(make: Make) -> Tensor:
    """Only points 1, 3 and 5 are finite."""
    return along_x(make, nan, 1, inf, 2, -inf, 4)


def choices(make: Make, points: int, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
    return make.index(make.uniform(*shape, high=points), dtype)
