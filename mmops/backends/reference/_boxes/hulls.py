"""Convex hulls of a few points, by gift wrapping.

The walk goes right along the bottom and then left along the top, and takes no point twice. So it closes
however its slopes round, as they do for points that are nearly equal or nearly in line.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from mmops.backends.reference._boxes.polygons import cross


class Hulls(NamedTuple):
    """Hulls, a row each.

    Attributes:
        corners: `(N, P, 2)`, turning from x toward y. The first is repeated to fill a row.
        owners: `(N, P)`: which point each corner is. Of equal points, it is the first.
    """

    corners: Tensor
    owners: Tensor
    areas: Tensor

    @property
    def sides(self) -> Tensor:
        return self.corners.roll(-1, 1) - self.corners


def hulls(points: Tensor) -> Hulls:
    """Wrap `(N, P, 2)` points."""
    x, y = points.unbind(2)
    numbers = torch.arange(points.shape[1], device=points.device)
    start, last = _least(x, y), _least(-x, -y)
    current, owners = start, [start]
    direction, unused = torch.ones_like(x[:, :1]), torch.ones_like(x, dtype=torch.bool)
    for _ in range(points.shape[1] - 1):
        direction = direction.where(current != last, -1)
        dx, dy = (x - x.gather(1, current)) * direction, (y - y.gather(1, current)) * direction
        ahead = unused & ((dx > 0) | ((dx == 0) & (dy > 0)))
        best = _least((dy / dx).where(ahead & (dx > 0), torch.inf), -(dx + dy.abs()).where(ahead, 0))
        current = best.where(ahead.any(1, keepdim=True), start)
        unused = unused & (numbers != current)
        owners.append(current)
    order = torch.cat(owners, dim=1)
    corners = points.gather(1, order[:, :, None].expand_as(points))
    spokes = corners - corners[:, :1]
    return Hulls(corners, order, (cross(spokes, spokes.roll(-1, 1)).sum(1) / 2).clamp(min=0))


def _least(key: Tensor, tie_breaker: Tensor) -> Tensor:
    return tie_breaker.where(key == key.amin(1, keepdim=True), torch.inf).argmin(1, keepdim=True)
