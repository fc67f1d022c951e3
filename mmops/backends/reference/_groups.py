"""Grouping points by a key, and reducing the features of each group."""

from __future__ import annotations

import torch
from torch import Tensor

from mmops.backends.reference._chunks import chunks, summed_dtype


def ranks_in_groups(groups: Tensor, counts: Tensor) -> Tensor:
    """Return how many earlier points each point's group has. `counts` has the size of each group."""
    ordered, order = groups.sort(stable=True)
    starts = counts.cumsum(0) - counts
    ranks = torch.arange(len(groups), device=groups.device) - starts[ordered]
    return torch.empty_like(ranks).scatter(0, order, ranks)


def group_sums(features: Tensor, points: Tensor, groups: Tensor, count: int) -> Tensor:
    """Add each `features[points[i]]` to row `groups[i]` of `count`, in float32 or wider."""
    sums = features.new_zeros(count, features.shape[1], dtype=summed_dtype(features))
    for part in chunks(len(points), features.shape[1]):
        sums = sums.index_add(0, groups[part], features[points[part]].to(sums.dtype))
    return sums


def first_largest(features: Tensor, points: Tensor, groups: Tensor, count: int) -> Tensor:
    """Return, for each group and channel, the first of its points with the largest feature, or with NaN."""
    features, winners = features.detach().to(summed_dtype(features)), []
    for part in chunks(features.shape[1], len(points)):
        values = features[:, part][points]
        rows = groups[:, None].expand_as(values)
        largest = values.new_zeros(count, values.shape[1])
        largest = largest.scatter_reduce(0, rows, values, "amax", include_self=False)
        candidates = torch.where((values == largest[groups]) | values.isnan(), points[:, None], len(features))
        first = candidates.new_zeros(largest.shape)
        winners.append(first.scatter_reduce(0, rows, candidates, "amin", include_self=False))
    return torch.cat(winners, dim=1)
