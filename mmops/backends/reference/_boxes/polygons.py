"""The overlap of rotated boxes and of quadrilaterals.

One box of a pair is mapped to the unit square, or as two triangles to the unit triangle, and the other's
outline is clamped to that. No crossing is ever classified, so shared sides and corners are not special.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from mmops.backends.reference._chunks import chunks

# Overlaps of thin boxes need more digits than the boxes have. Other devices may have no float64.
_WITH_FLOAT64 = ("cpu", "cuda")


class Polygons(NamedTuple):
    """Boxes, a row each.

    Attributes:
        shapes: cx, cy, w, h, cos, sin; or four corners, in an order whose first diagonal lies inside.
        bounds: x1, y1, x2, y2, which are NaN for a box that overlaps nothing.
    """

    shapes: Tensor
    areas: Tensor
    bounds: Tensor
    finite: Tensor

    def select(self, rows: Tensor | slice) -> Polygons:
        return Polygons(*(part[rows] for part in self))


def widened(boxes: Tensor) -> Tensor:
    return boxes.double() if boxes.device.type in _WITH_FLOAT64 else boxes


def polygons(boxes: Tensor, clockwise: bool = True) -> Polygons:
    """Prepare rotated boxes, `(N, 5)`, or quadrilaterals, `(N, 8)`."""
    boxes = widened(boxes)
    if boxes.shape[1] == 5:
        cx, cy, w, h, angle = boxes.unbind(1)
        cos, sin = angle.cos(), (angle if clockwise else -angle).sin()
        shapes, areas = torch.stack([cx, cy, w, h, cos, sin], dim=1), w * h
        reach = torch.stack([(w * cos).abs() + (h * sin).abs(), (w * sin).abs() + (h * cos).abs()], dim=1) / 2
        bounds = torch.cat([boxes[:, :2] - reach, boxes[:, :2] + reach], dim=1)
    else:
        corners = _untangled(boxes.unflatten(1, (4, 2)))
        shapes, areas = corners.flatten(1), (_turn(corners, 0, 1, 2) + _turn(corners, 0, 2, 3)).abs() / 2
        bounds = torch.cat([corners.amin(1), corners.amax(1)], dim=1)
    finite = boxes.isfinite().all(1)
    return Polygons(shapes, areas, bounds.where((finite & (areas > 0))[:, None], torch.nan), finite)


def cross(a: Tensor, b: Tensor) -> Tensor:
    return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]


def _turn(corners: Tensor, a: int, b: int, c: int) -> Tensor:
    return cross(corners[:, b] - corners[:, a], corners[:, c] - corners[:, a])


def _untangled(corners: Tensor) -> Tensor:
    """Order the corners so that no sides cross, and the diagonal from the first corner lies inside."""
    a, b, c, d = (_turn(corners, *three).sign() for three in ((0, 1, 2), (0, 2, 3), (0, 1, 3), (1, 2, 3)))
    result = corners[:, [0, 1, 3, 2]]
    for fits, order in ((a * c < 0, [0, 2, 1, 3]), (c * d >= 0, [1, 2, 3, 0]), (a * b >= 0, [0, 1, 2, 3])):
        result = corners[:, order].where(fits[:, None, None], result)
    return result


def may_overlap(first: Tensor, second: Tensor) -> Tensor:
    """Return whether bounds, which broadcast, touch."""
    across = (first[..., 0] <= second[..., 2]) & (second[..., 0] <= first[..., 2])
    return across & (first[..., 1] <= second[..., 3]) & (second[..., 1] <= first[..., 3])


def overlaps_where(near: Tensor, first: Polygons, second: Polygons, mode: str) -> Tensor:
    """Return the overlaps of the pairs that `near` marks, and 0 for the others.

    `near` has a row for each of `first`, and a column for each of `second` unless the two are aligned.
    """
    result = torch.zeros_like(near, dtype=first.areas.dtype)
    pairs = near.nonzero()
    for part in chunks(len(pairs), 64):
        at = pairs[part].unbind(1)
        result[at] = _overlap(first.select(at[0]), second.select(at[-1]), mode).to(result.dtype)
    return result


def _overlap(first: Polygons, second: Polygons, mode: str) -> Tensor:
    if first.shapes.shape[1] == 6:
        share = _clipped_area(*in_unit_square(first.shapes, second.shapes), slope=0)
    else:
        share = share_of_quadrilateral(first.shapes.unflatten(1, (4, 2)), second.shapes.unflatten(1, (4, 2)))
    if mode == "iof":
        return share.nan_to_num(0).clamp(max=1)
    return (share / (1 + second.areas / first.areas - share)).nan_to_num(0).clamp(0, 1)


def in_unit_square(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Return x and y, `(4, P)`, of the second box's corners where the first is the unit square."""
    (cx, cy, w, h, cos, sin), (x, y, other_w, other_h, other_cos, other_sin) = first.T, second.T
    x, y = x - cx, y - cy
    turn_cos, turn_sin = cos * other_cos + sin * other_sin, cos * other_sin - sin * other_cos
    u, v = (
        torch.stack([-other_w, other_w, other_w, -other_w]),
        torch.stack([-other_h, -other_h, other_h, other_h]),
    )
    return (
        (x * cos + y * sin + (u * turn_cos - v * turn_sin) / 2) / w + 0.5,
        (y * cos - x * sin + (u * turn_sin + v * turn_cos) / 2) / h + 0.5,
    )


def share_of_quadrilateral(first: Tensor, second: Tensor) -> Tensor:
    """Return the share of quadrilaterals, `(P, 4, 2)`, that polygons of any number of corners cover."""
    spokes, corners = first - first[:, :1], (second - first[:, :1]).transpose(0, 1)
    shared = area = spokes.new_zeros(())
    for u, v in ((spokes[:, 1], spokes[:, 2]), (spokes[:, 2], spokes[:, 3])):
        scale = cross(u, v)
        inside = _clipped_area(cross(corners, v) / scale, cross(u, corners) / scale, slope=1)
        shared, area = shared + inside.nan_to_num(0) * scale.abs(), area + scale.abs() / 2
    return shared / area


def _clipped_area(x: Tensor, y: Tensor, slope: int) -> Tensor:
    """Return a polygon's area within `0 <= x <= 1, 0 <= y <= 1 - slope * x`: the integral of clamped y dx."""
    next_x, next_y = x.roll(-1, 0), y.roll(-1, 0)
    left = x.clamp(0, 1)
    width = next_x.clamp(0, 1) - left
    steepness = ((next_y - y) / (next_x - x)).where(width != 0, 0)
    # Going from the nearer end, a corner that has diverged takes no digits from the other.
    nearer = x.abs() <= next_x.abs()
    x, y = x.where(nearer, next_x), y.where(nearer, next_y)
    start, rise, top = y + (left - x) * steepness, width * steepness, 1 - slope * left

    # Clamped y is linear between the points where a side meets the bottom and the top.
    meets = torch.stack([-start / rise, (top - start) / (rise + slope * width)]).nan_to_num(0).clamp(0, 1)
    low, high = meets.aminmax(dim=0)
    mean = torch.zeros_like(low)
    for length, middle in ((low, low / 2), (high - low, (low + high) / 2), (1 - high, (1 + high) / 2)):
        mean += length * (start + middle * rise).clamp(min=0).minimum(top - slope * middle * width)
    area = (mean * width).sum(0).abs()
    # Sides that pass above cancel only up to rounding, and boxes that are apart must give exactly 0.
    return area.where(area > 8 * torch.finfo(area.dtype).eps * width.abs().sum(0), 0)
