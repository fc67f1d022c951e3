"""The Chamfer distance between sets of points in the plane."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor
from torch.nn import functional

from mmops.layout._functions import with_layouts
from mmops.ops import _clouds
from mmops.ops.knn import knn

__all__ = ["chamfer_distance"]


@functools.partial(with_layouts, inputs={"xyz1": "N??", "xyz2": "N??"}, outputs=[("N?", "xyz1")] * 4)
def chamfer_distance(xyz1: Tensor, xyz2: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Measure from each point of two sets to the nearest point of the other set. It runs on `knn`.

    Args:
        xyz1: `(B, N, 2)`.
        xyz2: `(B, M, 2)`.

    Returns:
        Squared distances `(B, N)` and `(B, M)`, which are differentiable, then the nearest points' int32
        indices, in the same shapes. Against an empty set they are inf and 0.
    """
    _clouds.check_clouds(("xyz1", "xyz2"), xyz1, xyz2, columns=2)
    first, second = functional.pad(xyz1.detach(), (0, 1)), functional.pad(xyz2.detach(), (0, 1))
    nearest1, nearest2 = knn(1, second, first).squeeze(1), knn(1, first, second).squeeze(1)
    return _to_nearest(xyz1, xyz2, nearest1), _to_nearest(xyz2, xyz1, nearest2), nearest1, nearest2


def _to_nearest(points: Tensor, others: Tensor, nearest: Tensor) -> Tensor:
    """x and y are kept apart, since torch is slow along an axis of two."""
    wide = functional.pad(others.to(torch.promote_types(others.dtype, torch.float32)), (0, 0, 0, 1))
    (x, y), at = points.unbind(2), nearest.long()
    their_x, their_y = (each.gather(1, at) for each in wide.unbind(2))
    # The padding index of a point that has no neighbour must neither be read nor get its gradient.
    is_finite = _are_finite(x, y)
    is_paired = is_finite & _are_finite(their_x, their_y) & (nearest < others.shape[1])
    squares = (x - their_x).where(is_paired, 0).square() + (y - their_y).where(is_paired, 0).square()
    return squares.where(is_paired, math.inf).where(is_finite, math.nan).to(points.dtype)


def _are_finite(x: Tensor, y: Tensor) -> Tensor:
    return (x.abs() < math.inf) & (y.abs() < math.inf)
