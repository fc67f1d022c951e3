from collections.abc import Sequence

import torch
from torch import Tensor

from mmops.backends.reference import backend
from mmops.backends.reference._groups import ranks_in_groups


@backend.kernel("dynamic_voxelization")
def dynamic_voxelization(
    points: Tensor, voxel_size: Sequence[float], origin: Sequence[float], grid_size: Sequence[int]
) -> Tensor:
    xyz = points[:, :3].float()
    cells = ((xyz - xyz.new_tensor(origin)) / xyz.new_tensor(voxel_size)).floor()
    inside = ((cells >= 0) & (cells < xyz.new_tensor(grid_size))).all(1, keepdim=True)
    return cells.where(inside, -1).flip(1).int()


@backend.kernel("voxelization")
def voxelization(
    points: Tensor,
    voxel_size: Sequence[float],
    origin: Sequence[float],
    grid_size: Sequence[int],
    max_points: int,
    max_voxels: int,
) -> tuple[Tensor, Tensor, Tensor]:
    cells = dynamic_voxelization(points, voxel_size, origin, grid_size)
    inside = cells[:, 0] >= 0
    points, cells = points[inside], cells[inside]
    z, y, x = cells.long().unbind(1)
    keys = (z * grid_size[1] + y) * grid_size[0] + x
    _, groups, counts = keys.unique(return_inverse=True, return_counts=True)
    ranks = ranks_in_groups(groups, counts)

    firsts = (ranks == 0).nonzero()[:max_voxels, 0]
    voxel_of_group = torch.full_like(counts, -1)
    voxel_of_group[groups[firsts]] = torch.arange(len(firsts), device=points.device)
    voxel_of_point = voxel_of_group[groups]
    kept = (voxel_of_point >= 0) & (ranks < max_points)
    voxels = points.new_zeros(len(firsts), max_points, points.shape[1])
    voxels[voxel_of_point[kept], ranks[kept]] = points[kept]
    return voxels, cells[firsts], counts[groups[firsts]].clamp(max=max_points).int()
