"""Furthest point sampling (Eldar et al., 1997), by position, by features or by given distances."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from mmops._core.op import Output, coordinate
from mmops._core.torch_op import TensorOp
from mmops.ops import _clouds
from mmops.ops._checks import as_int, check_tensor

__all__ = ["furthest_point_sample", "furthest_point_sample_with_dist", "furthest_point_sample_with_features"]


def _check_points(points: Tensor) -> None:
    check_tensor("points_xyz", points, ("B", "N", 3))
    _clouds.check_point_count("points_xyz", points.shape[1])


def _check_distances(distances: Tensor) -> None:
    check_tensor("points_dist", distances, ("B", "N", "N"))
    check_tensor("points_dist", distances, ("B", distances.shape[1], distances.shape[1]))


def _check_features(features: Tensor) -> None:
    check_tensor("features", features, ("B", "C", "N"))
    _clouds.check_point_count("features", features.shape[2])


def _sampler(name: str, tensor: str, layout: str, check_input: Callable[[Tensor], None]) -> TensorOp:
    def check(input: Tensor, num_points: int) -> None:
        check_input(input)
        _clouds.check_sample_count("num_points", num_points, least=0)

    return TensorOp(
        name,
        tensors=[coordinate(tensor, layout)],
        options="int num_points",
        output=Output("??", like=torch.int32, grad=False),
        shape=lambda input, num_points: (input.shape[0], num_points),
        family="furthest_point_sample",
        check=check,
    )


_by_position = _sampler("furthest_point_sample", "points_xyz", "???", _check_points)
_by_distances = _sampler("furthest_point_sample_with_dist", "points_dist", "???", _check_distances)
_by_features = _sampler("furthest_point_sample_with_features", "features", "NC?", _check_features)


@_by_position.function
def furthest_point_sample(points_xyz: Tensor, num_points: int) -> Tensor:
    """Take point 0, and then again and again the point that is furthest from all those taken.

    Of equally far points, the lowest index is taken. Once every point lies on one that was taken, the rest
    is 0. Apart from point 0, one that is NaN or infinite is never taken.

    Args:
        points_xyz: Clouds, `(B, N, 3)`.
        num_points: Samples from each cloud. It may exceed `N`.

    Returns:
        int32 `(B, num_points)`, in the order of taking.
    """
    return _by_position(points_xyz, as_int("num_points", num_points))


@_by_distances.function
def furthest_point_sample_with_dist(points_dist: Tensor, num_points: int) -> Tensor:
    """`furthest_point_sample` by given distances.

    Args:
        points_dist: `(B, N, N)`. Row i holds the distances from point i. A NaN is passed over, and one on
            the diagonal rules its point out.
        num_points: Samples from each cloud.

    Returns:
        int32 `(B, num_points)`.
    """
    return _by_distances(points_dist, as_int("num_points", num_points))


@_by_features.function
def furthest_point_sample_with_features(features: Tensor, num_points: int) -> Tensor:
    """`furthest_point_sample` by Euclidean distance between features, with no matrix of all pairs.

    Args:
        features: `(B, C, N)`.
        num_points: Samples from each cloud.

    Returns:
        int32 `(B, num_points)`.
    """
    return _by_features(features, as_int("num_points", num_points))
