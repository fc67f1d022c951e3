"""Sorting points into voxels."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from mmops.onnx._graph import stack
from mmops.onnx._lowering import lowering
from mmops.onnx._lowerings._groups import groups_of_valid, reduce_groups
from mmops.onnx._value import Value


@lowering("dynamic_voxelization")
def dynamic_voxelization(
    points: Value, voxel_size: Sequence[float], origin: Sequence[float], grid_size: Sequence[int]
) -> Value:
    xyz = points[:, :3].to(torch.float32)
    cells = ((xyz - xyz.like(origin)) / xyz.like(voxel_size)).floor()
    x, y, z = (((cells > 0) | cells.eq(0)) & (cells < xyz.like(grid_size)))[:, None].unbind(3)
    return cells.where(x & y & z, -1)[:, [2, 1, 0]].long()


@lowering("voxelization")
def voxelization(
    points: Value,
    voxel_size: Sequence[float],
    origin: Sequence[float],
    grid_size: Sequence[int],
    max_points: int,
    max_voxels: int,
) -> tuple[Value, Value, Value]:
    cells = dynamic_voxelization(points, voxel_size, origin, grid_size)
    inside = (cells[:, 0] >= 0).nonzero()[0]
    points, cells = points[inside], cells[inside]
    z, y, x = cells.unbind(3)
    groups = groups_of_valid((z * grid_size[1] + y) * grid_size[0] + x, sorted=False)
    ranks, firsts = groups.ranks(), groups.firsts[:max_voxels]
    kept = ((groups.of_row < max_voxels) & (ranks < max_points)).nonzero()[0]
    blank = points.graph.full([firsts.size(0), max_points, points.size(1)], 0, points.dtype)
    voxels = blank.apply("ScatterND", stack([groups.of_row, ranks], 1)[kept], points[kept])
    return voxels, cells[firsts], groups.counts[:max_voxels].minimum(max_points)


@lowering("dynamic_scatter", least_opset=18)
def dynamic_scatter(feats: Value, coors: Value, reduce_type: str) -> tuple[Value, ...]:
    groups = groups_of_valid(coors.where(~(coors < 0).any(1)[:, None], -1))
    graph, voxels = feats.graph, groups.counts.size(0)
    reduced = reduce_groups(feats, groups.of_row, voxels, reduce_type)
    if reduce_type == "mean":
        reduced = reduced / groups.counts.to(feats.dtype)[:, None]
    # The last result, which point had each maximum, serves the backward pass alone.
    return reduced, groups.keys, groups.of_row, groups.counts, graph.full([voxels, 0], 0, torch.int64)
