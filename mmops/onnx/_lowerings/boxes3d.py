"""Points in 3D boxes, and pooling them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from mmops.onnx._graph import cat
from mmops.onnx._lowering import lowering
from mmops.onnx._lowerings._groups import first_hits, groups_of_valid, reduce_groups, rows_of_batch
from mmops.onnx._value import Value


def _locate(points: Value, boxes: Value) -> tuple[Value, list[Value]]:
    """Tell which points are inside, and how far from a box's corner along its axes. The two broadcast."""
    (x, y, bottom, dx, dy, dz, yaw), (east, north, z) = boxes.unbind(7), points.unbind(3)
    cos, sin, east, north = yaw.cos(), yaw.sin(), east - x, north - y
    along, across = east * cos + north * sin, north * cos - east * sin
    inside = (along.abs() < dx / 2) & (across.abs() < dy / 2) & (z >= bottom) & (z <= bottom + dz)
    return inside, [along + dx / 2, across + dy / 2, z - bottom]


@lowering("points_in_boxes_all")
def points_in_boxes_all(points: Value, boxes: Value) -> Value:
    return _locate(points[:, :, None], boxes[:, None])[0]


@lowering("points_in_boxes_part")
def points_in_boxes_part(points: Value, boxes: Value) -> Value:
    first = first_hits(points_in_boxes_all(points, boxes), 1)[..., 0]
    return first.where(first < boxes.size(1), -1)


@lowering("roipoint_pool3d")
def roipoint_pool3d(points: Value, features: Value, boxes: Value, samples: int) -> tuple[Value, Value]:
    found = first_hits(_locate(points[:, None], boxes[:, :, None])[0], samples)
    counts = (found < points.size(1)).long().sum(2)
    chosen = found.gather(2, points.graph.arange(samples) % counts.maximum(1)[..., None])
    # An empty box reads the row of zeros after the points.
    return rows_of_batch(cat([points, features], 2).pad((0, 1), (0, 0)), chosen), counts.eq(0)


@lowering("roiaware_pool3d", least_opset=18)
def roiaware_pool3d(
    rois: Value, points: Value, features: Value, out_size: Sequence[int], max_pts_per_voxel: int, mode: str
) -> Value:
    box, point = _locate(points[None], rois[:, None])[0].nonzero().unbind(2, 0)
    boxes, cells = rois[box], box
    for axis, offset in enumerate(_locate(points[point], boxes)[1]):
        side, count = boxes[:, 3 + axis], out_size[axis]
        cells = cells * count + (offset / (side / count)).where(side > 0, 0).clamp(0, count - 1).long()
    kept = cells.where(groups_of_valid(cells).ranks() < max_pts_per_voxel - 1, -1)
    total, rows = rois.size(0) * math.prod(out_size), features[point]
    counts = reduce_groups(rois.graph.full([point.size(0), 1], 1, torch.int64), kept, total, "sum")
    pooled = reduce_groups(rows, kept, total, mode)
    pooled = pooled.where(counts > 0, 0) if mode == "max" else pooled / counts.maximum(1).to(rows.dtype)
    return pooled.reshape(-1, *out_size, features.size(1))
