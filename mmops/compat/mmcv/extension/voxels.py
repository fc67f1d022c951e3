"""Voxelization, as MMDetection3D's data preprocessor calls it."""

from __future__ import annotations

import torch
from torch import Tensor

from mmops.compat.mmcv.extension._buffers import fill
from mmops.ops.scatter_points import dynamic_scatter, dynamic_scatter_with_map
from mmops.ops.voxelize import dynamic_voxelization, voxelization

__all__ = [
    "dynamic_point_to_voxel_backward",
    "dynamic_point_to_voxel_forward",
    "dynamic_voxelize_forward",
    "hard_voxelize_forward",
]


def _check_axes(count: int) -> None:
    if count != 3:
        raise ValueError(f"NDim must be 3, got {count!r}")


def dynamic_voxelize_forward(
    points: Tensor, voxel_size: Tensor, coors_range: Tensor, coors: Tensor, NDim: int = 3
) -> None:
    _check_axes(NDim)
    fill("coors", coors, dynamic_voxelization(points, voxel_size.tolist(), coors_range.tolist()))


def hard_voxelize_forward(
    points: Tensor,
    voxel_size: Tensor,
    coors_range: Tensor,
    voxels: Tensor,
    coors: Tensor,
    num_points_per_voxel: Tensor,
    voxel_num: Tensor,
    max_points: int,
    max_voxels: int,
    NDim: int = 3,
    deterministic: bool = True,
) -> None:
    _check_axes(NDim)
    if -1 in (max_points, max_voxels):
        raise ValueError(
            "max_points and max_voxels must be positive; without limits, call dynamic_voxelize_forward"
        )
    gathered, cells, counts = voxelization(
        points, voxel_size.tolist(), coors_range.tolist(), max_points, max_voxels, deterministic
    )
    fill("voxels", voxels, gathered)
    fill("coors", coors, cells)
    fill("num_points_per_voxel", num_points_per_voxel, counts)
    voxel_num.fill_(len(counts))


def dynamic_point_to_voxel_forward(feats: Tensor, coors: Tensor, reduce_type: str) -> list[Tensor]:
    """Return the voxels' features and coordinates, each point's voxel, and each voxel's count of points."""
    return list(dynamic_scatter_with_map(feats.detach(), coors, reduce_type))


def dynamic_point_to_voxel_backward(
    grad_feats: Tensor,
    grad_reduced_feats: Tensor,
    feats: Tensor,
    reduced_feats: Tensor,
    coors_idx: Tensor,
    reduce_count: Tensor,
    reduce_type: str,
) -> None:
    """Reduce again, with each point's voxel for its coordinate, since the caller has kept no graph."""
    with torch.enable_grad():
        leaf = feats.detach().requires_grad_()
        reduced, _ = dynamic_scatter(leaf, coors_idx[:, None], reduce_type)
    fill("grad_feats", grad_feats, torch.autograd.grad(reduced, leaf, grad_reduced_feats)[0])
