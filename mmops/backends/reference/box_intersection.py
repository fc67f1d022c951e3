"""The outline of two boxes' overlap, by cutting the first along each side of the second.

Every vertex lies on two of the eight sides, and moves as their crossing does.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from mmops.backends.reference import backend
from mmops.backends.reference._boxes.polygons import cross, widened
from mmops.backends.reference._chunks import chunks, recomputed


class _Outline(NamedTuple):
    """Up to eight vertices a row, turning from x toward y, and the side along which each is left."""

    vertices: Tensor
    sides: Tensor
    size: Tensor

    @property
    def slots(self) -> Tensor:
        return torch.arange(8, device=self.size.device)

    def shifted(self, by: Tensor | int) -> Tensor:
        return (self.slots + by) % self.size.clamp(min=1)


@backend.kernel("oriented_box_intersection_2d")
def oriented_box_intersection_2d(corners1: Tensor, corners2: Tensor) -> tuple[Tensor, Tensor]:
    corners = torch.cat([widened(each.flatten(0, 1)) for each in (corners1, corners2)], dim=1)
    rows = torch.cat([recomputed(_intersect, corners[part]) for part in chunks(len(corners), 256)])
    rows = rows.to(corners1.dtype).unflatten(0, corners1.shape[:2])
    return rows[..., 0].clone(), rows[..., 1:].unflatten(2, (9, 2)).clone()


def _intersect(corners: Tensor) -> Tensor:
    """Take both boxes' corners, `(P, 8, 2)`. Return rows of the area and the nine vertices."""
    finite = corners.isfinite().flatten(1).all(1)[:, None, None]
    # 0, or NaN in every value and gradient of a pair.
    poison = (corners * torch.zeros_like(corners).where(finite, torch.nan)).sum((1, 2))
    corners = corners.where(finite, 0)
    origin = corners[:, :1].detach()
    corners = corners - origin
    outline = _from_least_angle(_clipped(corners.detach()))
    vertices, count = outline.vertices, outline.size
    if corners.requires_grad:
        vertices = vertices + _motion(corners, outline)
    spokes = vertices - vertices[:, :1]
    area = cross(spokes, _taken(spokes, outline.shifted(1))).where(outline.slots < count, 0).sum(1) / 2
    slots = torch.arange(9, device=count.device)
    closed = _taken(vertices + origin, slots.where(slots < count, 0))
    closed = closed.where(((slots <= count) & (count > 0))[:, :, None], 0)
    area = area - area.detach().clamp(max=0)
    return torch.cat([area[:, None], closed.flatten(1)], dim=1) + poison[:, None]


def _taken(points: Tensor, index: Tensor) -> Tensor:
    return points.gather(1, index[:, :, None].expand(-1, -1, 2))


def _directions(corners: Tensor) -> Tensor:
    return corners.unflatten(1, (2, 4)).roll(-1, 2).flatten(1, 2) - corners


def _clipped(corners: Tensor) -> _Outline:
    own, other = (
        cross(box[:, 2] - box[:, 0], box[:, 3] - box[:, 1]).sign()[:, None] for box in corners.split(4, dim=1)
    )
    slots = torch.arange(8, device=corners.device)
    vertices = _taken(corners, (slots % 4).where(own > 0, -slots % 4))
    outline = _Outline(vertices, (slots % 4).where(own > 0, 3 - slots % 4), 4 * (own * other != 0))
    reach, directions = corners[:, :4].abs().amax((1, 2), keepdim=True), _directions(corners)
    for side in range(4, 8):
        through, direction = corners[:, side, None], directions[:, side, None] * other[:, :, None]
        noise = (
            16 * torch.finfo(corners.dtype).eps * (direction.abs().flip(2) * (reach + through.abs())).sum(2)
        )
        depth = cross(direction, outline.vertices - through)
        outline = _cut(outline, depth.where(depth.abs() > noise, 0), side)
    return outline._replace(size=outline.size.where(outline.size > 2, 0))


def _cut(outline: _Outline, depth: Tensor, side: int) -> _Outline:
    """Keep the part whose depth is not negative."""
    (vertices, sides, count), following = outline, outline.shifted(1)
    next_depth, real = depth.gather(1, following), outline.slots < count
    crosses = real & (depth.sign() * next_depth.sign() < 0)
    share = (depth / (depth - next_depth)).where(crosses, 0)
    crossings = vertices + share[:, :, None] * (_taken(vertices, following) - vertices)
    kept = torch.stack([real & (depth >= 0), crosses], dim=2).flatten(1)
    sides = torch.stack([sides.where((depth > 0) | (next_depth >= 0), side), sides.where(depth < 0, side)], 2)
    order = (~kept).int().argsort(dim=1, stable=True)[:, :8]
    return _Outline(
        _taken(torch.stack([vertices, crossings], dim=2).flatten(1, 2), order),
        sides.flatten(1).gather(1, order),
        kept.sum(1, keepdim=True).clamp(max=8),
    )


def _from_least_angle(outline: _Outline) -> _Outline:
    """Start where the outline rises through the mean of its vertices."""
    y, real = outline.vertices[:, :, 1], outline.slots < outline.size
    above = y * outline.size >= y.where(real, 0).sum(1, keepdim=True)
    rises = real & above & ~above.gather(1, outline.shifted(-1))
    order = outline.shifted(rises.int().argmax(1, keepdim=True))
    return _Outline(_taken(outline.vertices, order), outline.sides.gather(1, order), outline.size)


def _motion(corners: Tensor, outline: _Outline) -> Tensor:
    """Return zeros that have the vertices' derivatives."""
    directions, vertices = _directions(corners), outline.vertices
    arriving, leaving = outline.sides.gather(1, outline.shifted(-1)), outline.sides
    e, f = _taken(directions, arriving), _taken(directions, leaving)
    off_e, off_f = (
        cross(e, _taken(corners, arriving) - vertices),
        cross(f, _taken(corners, leaving) - vertices),
    )
    turn = cross(e, f)[:, :, None]
    motion = f * (off_e - off_e.detach())[:, :, None] - e * (off_f - off_f.detach())[:, :, None]
    return (motion / turn.where(turn != 0, 1)).where(turn != 0, 0)
