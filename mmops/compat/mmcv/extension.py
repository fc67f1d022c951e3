"""The functions of `mmcv._ext` that projects call themselves. Most fill buffers that their caller made."""

from __future__ import annotations

import torch
from torch import Tensor

from mmops.ops.iou3d import boxes_overlap_bev, nms3d, nms3d_normal
from mmops.ops.scatter_points import dynamic_scatter, dynamic_scatter_with_map
from mmops.ops.voxelize import dynamic_voxelization, voxelization

__all__ = [
    "dynamic_point_to_voxel_backward",
    "dynamic_point_to_voxel_forward",
    "dynamic_voxelize_forward",
    "hard_voxelize_forward",
    "iou3d_boxes_overlap_bev_forward",
    "iou3d_nms3d_forward",
    "iou3d_nms3d_normal_forward",
]


def _fill(name: str, buffer: Tensor, result: Tensor) -> None:
    """Write `result` to the first rows of `buffer`, and leave the rest."""
    if buffer.shape[1:] != result.shape[1:] or len(buffer) < len(result):
        raise ValueError(
            f"{name} must have room for a result of shape {tuple(result.shape)}, got {tuple(buffer.shape)}"
        )
    buffer.detach()[: len(result)] = result


def _check_axes(count: int) -> None:
    if count != 3:
        raise ValueError(f"NDim must be 3, got {count!r}")


def dynamic_voxelize_forward(
    points: Tensor, voxel_size: Tensor, coors_range: Tensor, coors: Tensor, NDim: int = 3
) -> None:
    _check_axes(NDim)
    _fill("coors", coors, dynamic_voxelization(points, voxel_size.tolist(), coors_range.tolist()))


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
    _fill("voxels", voxels, gathered)
    _fill("coors", coors, cells)
    _fill("num_points_per_voxel", num_points_per_voxel, counts)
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
    _fill("grad_feats", grad_feats, torch.autograd.grad(reduced, leaf, grad_reduced_feats)[0])


def iou3d_boxes_overlap_bev_forward(boxes_a: Tensor, boxes_b: Tensor, ans_overlap: Tensor) -> None:
    _fill("ans_overlap", ans_overlap, boxes_overlap_bev(boxes_a, boxes_b))


def iou3d_nms3d_forward(boxes: Tensor, keep: Tensor, num_out: Tensor, nms_overlap_thresh: float) -> None:
    """`boxes` come best first, and of equal scores the first wins."""
    _fill_kept(keep, num_out, nms3d(boxes, boxes.new_zeros(len(boxes)), nms_overlap_thresh))


def iou3d_nms3d_normal_forward(
    boxes: Tensor, keep: Tensor, num_out: Tensor, nms_overlap_thresh: float
) -> None:
    _fill_kept(keep, num_out, nms3d_normal(boxes, boxes.new_zeros(len(boxes)), nms_overlap_thresh))


def _fill_kept(keep: Tensor, num_out: Tensor, kept: Tensor) -> None:
    _fill("keep", keep, kept)
    num_out.fill_(len(kept))
