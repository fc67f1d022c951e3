"""Pixel aggregation (Wang et al., PANet, 2019)."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mmops.ops import _flood
from mmops.ops._boxes import from_numpy
from mmops.ops._checks import as_float, as_int, check_tensor

__all__ = ["pixel_group"]


def pixel_group(
    score: Any,
    mask: Any,
    embedding: Any,
    kernel_label: Any,
    kernel_contour: Any,
    kernel_region_num: int,
    distance_threshold: float,
) -> list[list[float]]:
    """Grow each kernel over the pixels whose embedding is near its own mean. Takes tensors or NumPy arrays.

    Args:
        score: `(H, W)`.
        mask: `(H, W)`: the pixels that may join a kernel.
        embedding: `(H, W, E)`.
        kernel_label: Integers, `(H, W)`, below `kernel_region_num`; 0 for none.
        kernel_contour: `(H, W)`: the labelled pixels from which growth starts.
        kernel_region_num: The number of labels, 0 included.
        distance_threshold: A pixel joins if it is nearer than this.

    Returns:
        A list for each label: its mean score, its number of pixels, then x and y of each, by rows.
    """
    count = as_int("kernel_region_num", kernel_region_num, 1, 2**31)
    labels = _flood.as_labels("kernel_label", kernel_label, count - 1, "kernel_region_num")
    score, embedding = from_numpy(score), from_numpy(embedding)
    check_tensor("score", score, labels.shape, beside=labels)
    check_tensor("embedding", embedding, (*labels.shape, "E"), beside=labels)
    mask = _flood.as_mask("mask", mask, labels.shape, labels)
    seeds = _flood.as_mask("kernel_contour", kernel_contour, labels.shape, labels).int()
    radius = as_float("distance_threshold", distance_threshold, 0.0)
    grown = _flood.flood_within(labels, mask, seeds, embedding, _means(embedding, labels, count), radius)
    rows, columns = grown.nonzero(as_tuple=True)
    owners, order = grown[rows, columns].sort(stable=True)
    sizes = owners.bincount(minlength=count)
    points = torch.stack([columns, rows], dim=1)[order].float().split(sizes.tolist())
    means = _means(score[..., None], grown, count)[:, 0].tolist()
    return [[mean, float(len(own)), *own.flatten().tolist()] for mean, own in zip(means, points, strict=True)]


def _means(values: Tensor, labels: Tensor, count: int) -> Tensor:
    """Return the mean of each label's `(H, W, E)` values. Label 0, and one with no pixel, has zeros."""
    places = labels.nonzero(as_tuple=True)
    owners, chosen = (
        labels[places],
        values.detach()[places].to(torch.promote_types(values.dtype, torch.float32)),
    )
    sums = chosen.new_zeros(count, values.shape[2]).index_add_(0, owners, chosen)
    return sums / owners.bincount(minlength=count).clamp(min=1)[:, None]
