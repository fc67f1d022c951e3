"""Point sets and quadrilaterals."""

from __future__ import annotations

import itertools

import torch

from mmops.onnx._graph import stack
from mmops.onnx._lowering import lowering
from mmops.onnx._lowerings._groups import rows_of_batch
from mmops.onnx._value import Value

# Areas that differ by less than this share are equal but for rounding.
_TIE = {torch.float64: 2.0**-36, torch.float32: 2.0**-18}


@lowering("min_area_polygons")
def min_area_polygons(pointsets: Value) -> Value:
    """The smallest rectangle has a side along one of the hull's. Trying every two points needs no hull."""
    x, y = pointsets[:, ::2], pointsets[:, 1::2]
    first, second = map(list, zip(*itertools.combinations(range(9), 2), strict=True))
    dx, dy = x[:, second] - x[:, first], y[:, second] - y[:, first]
    # The axis u is (1 - tilt, tilt): the side, turned by right angles into the first quadrant.
    turned, length = dy.where((dx > 0).eq(dy > 0), dx).abs(), dx.abs() + dy.abs()
    tilt = (turned / length).where(turned < length, 0)[..., None]
    level, east, south = 1 - tilt, (x - x[:, :1])[:, None], (y - y[:, :1])[:, None]
    along, across = east * level + south * tilt, south * level - east * tilt
    (min_u, max_u), (min_v, max_v) = ((-(-each).amax(2), each.amax(2)) for each in (along, across))
    norm = level * level + tilt * tilt
    areas = (max_u - min_u) * (max_v - min_v) / norm[..., 0]
    is_smallest = areas <= (-areas).amax(1)[:, None] * -(1 + _TIE[areas.dtype])
    u, v = stack([max_u, min_u, min_u, max_u], 2), stack([min_v, min_v, max_v, max_v], 2)
    corners = stack([(u * level - v * tilt) / norm, (u * tilt + v * level) / norm], 3)
    # ArgMax fails where there are no rows.
    best = tilt[..., 0].where(is_smallest, 1).topk(1, largest=False)[1]
    return (rows_of_batch(corners, best) + pointsets[:, None, None, :2]).reshape(-1, 8)


@lowering("points_in_polygons")
def points_in_polygons(points: Value, polygons: Value) -> Value:
    x, y = (polygons[:, axis::2] - points[:, axis, None, None] for axis in (0, 1))
    next_x, next_y = x[..., [1, 2, 3, 0]], y[..., [1, 2, 3, 0]]
    turn, ends_above = x * next_y - y * next_x, next_y > 0
    # Of the ray from the point toward +x.
    crossings = (~(y > 0).eq(ends_above) & (turn > 0).eq(ends_above)).long().sum(2)
    return (crossings % 2).eq(1) & ~(turn.eq(0) & (x * next_x + y * next_y <= 0)).any(2)
