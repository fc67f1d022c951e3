import math
from collections.abc import Callable

import torch
from torch import Tensor

from mmops.backends.reference import backend
from mmops.backends.reference._distances import squared_distances


@backend.kernel("furthest_point_sample")
def furthest_point_sample(points: Tensor, count: int) -> Tensor:
    def distances_from(taken: Tensor) -> Tensor:
        return squared_distances(points.take_along_dim(taken[:, None, None], 1), points).squeeze(1)

    return _sample(distances_from, points.isfinite().all(2), points, count)


@backend.kernel("furthest_point_sample_with_features")
def furthest_point_sample_with_features(features: Tensor, count: int) -> Tensor:
    def distances_from(taken: Tensor) -> Tensor:
        return (features - features.take_along_dim(taken[:, None, None], 2)).square().sum(1)

    return _sample(distances_from, features.isfinite().all(1), features, count)


@backend.kernel("furthest_point_sample_with_dist")
def furthest_point_sample_with_dist(distances: Tensor, count: int) -> Tensor:
    clouds = torch.arange(len(distances), device=distances.device)
    eligible = ~distances.diagonal(dim1=1, dim2=2).isnan()
    return _sample(lambda taken: distances[clouds, taken], eligible, distances, count)


def _sample(distances_from: Callable[[Tensor], Tensor], eligible: Tensor, like: Tensor, count: int) -> Tensor:
    samples = like.new_zeros(len(like), count, dtype=torch.int64)
    nearest = like.new_full(eligible.shape, math.inf).where(eligible, 0)
    for number in range(1, min(count, eligible.shape[1])):
        nearest = nearest.fmin(distances_from(samples[:, number - 1]))
        furthest, taken = nearest.max(1)
        samples[:, number] = taken.where(furthest > 0, 0)
    return samples.int()
