"""Neighbours, sampling and grouping in batches of clouds."""

from __future__ import annotations

import torch
from torch import Tensor

from mmops import ops
from mmops.compat.mmcv.extension._buffers import add_gradients, fill

__all__ = [
    "ball_query_forward",
    "furthest_point_sampling_forward",
    "furthest_point_sampling_with_dist_forward",
    "gather_points_backward",
    "gather_points_forward",
    "group_points_backward",
    "group_points_forward",
    "knn_forward",
    "points_in_boxes_all_forward",
    "points_in_boxes_cpu_forward",
    "points_in_boxes_part_forward",
    "three_interpolate_backward",
    "three_interpolate_forward",
    "three_nn_forward",
]


def ball_query_forward(
    new_xyz: Tensor,
    xyz: Tensor,
    idx: Tensor,
    b: int,
    n: int,
    m: int,
    min_radius: float,
    max_radius: float,
    nsample: int,
) -> None:
    fill("idx", idx, ops.ball_query(min_radius, max_radius, nsample, xyz, new_xyz))


@torch.no_grad()
def knn_forward(
    xyz: Tensor, new_xyz: Tensor, idx: Tensor, dist2: Tensor, b: int, n: int, m: int, nsample: int
) -> None:
    nearest = ops.knn(nsample, xyz, new_xyz).mT
    fill("idx", idx, nearest)
    fill("dist2", dist2, (ops.grouping_operation(xyz.mT, nearest) - new_xyz.mT[..., None]).square().sum(1))


def three_nn_forward(
    unknown: Tensor, known: Tensor, dist2: Tensor, idx: Tensor, b: int, n: int, m: int
) -> None:
    distances, nearest = ops.three_nn(unknown, known)
    fill("dist2", dist2, distances.square())
    fill("idx", idx, nearest)


def furthest_point_sampling_forward(
    points: Tensor, temp: Tensor, idx: Tensor, b: int, n: int, m: int
) -> None:
    fill("idx", idx, ops.furthest_point_sample(points, m))


def furthest_point_sampling_with_dist_forward(
    points: Tensor, temp: Tensor, idx: Tensor, b: int, n: int, m: int
) -> None:
    fill("idx", idx, ops.furthest_point_sample_with_dist(points, m))


def gather_points_forward(
    points: Tensor, idx: Tensor, out: Tensor, b: int, c: int, n: int, npoints: int
) -> None:
    fill("out", out, ops.gather_points(points, idx))


def gather_points_backward(
    grad_out: Tensor, idx: Tensor, grad_points: Tensor, b: int, c: int, n: int, npoints: int
) -> None:
    add_gradients("gather_points", grad_out, (grad_points, idx), [grad_points])


def group_points_forward(
    points: Tensor, idx: Tensor, out: Tensor, b: int, c: int, n: int, npoints: int, nsample: int
) -> None:
    fill("out", out, ops.grouping_operation(points, idx))


def group_points_backward(
    grad_out: Tensor, idx: Tensor, grad_points: Tensor, b: int, c: int, n: int, npoints: int, nsample: int
) -> None:
    add_gradients("grouping_operation", grad_out, (grad_points, idx, None, None), [grad_points])


def three_interpolate_forward(
    points: Tensor, idx: Tensor, weight: Tensor, out: Tensor, b: int, c: int, m: int, n: int
) -> None:
    fill("out", out, ops.three_interpolate(points, idx, weight))


def three_interpolate_backward(
    grad_out: Tensor, idx: Tensor, weight: Tensor, grad_points: Tensor, b: int, c: int, n: int, m: int
) -> None:
    add_gradients("three_interpolate", grad_out, (grad_points, idx, weight), [grad_points])


def points_in_boxes_part_forward(boxes: Tensor, points: Tensor, indices: Tensor) -> None:
    fill("indices", indices, ops.points_in_boxes_part(points, boxes))


def points_in_boxes_all_forward(boxes: Tensor, points: Tensor, indices: Tensor) -> None:
    fill("indices", indices, ops.points_in_boxes_all(points, boxes))


def points_in_boxes_cpu_forward(boxes: Tensor, points: Tensor, indices: Tensor) -> None:
    """Of one cloud, with a row for each box."""
    fill("indices", indices, ops.points_in_boxes_all(points[None], boxes[None])[0].T)
