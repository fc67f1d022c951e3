"""Gathering the features of points by their indices."""

from __future__ import annotations

from mmops.onnx._lowering import lowering
from mmops.onnx._lowerings._groups import cloud_of_each_row, rows_of_batch
from mmops.onnx._value import Value


@lowering("gather_points")
def gather_points(features: Value, indices: Value) -> Value:
    """Take `(B, C, N)` and `(B, ...)` to `(B, C, ...)`."""
    rows = rows_of_batch(features.permute(0, 2, 1), indices)
    return rows.permute(0, indices.rank, *range(1, indices.rank))


@lowering("three_interpolate")
def three_interpolate(features: Value, indices: Value, weight: Value) -> Value:
    a, b, c = (gather_points(features, indices[..., n]) * weight[:, None, :, n] for n in range(3))
    return a + b + c


@lowering("grouping_operation")
def grouping_operation(
    features: Value, indices: Value, counts: Value | None, index_counts: Value | None
) -> Value:
    if counts is None or index_counts is None:
        return gather_points(features, indices)
    starts, ends = cloud_of_each_row(counts, index_counts, indices.size(0))
    # A 0 pads the indices of an empty cloud, and reads the row of zeros.
    return features.pad((0, 1), (0, 0))[(starts + indices).where(ends > starts, -1)].permute(0, 2, 1)


@lowering("assign_score_withk")
def assign_score_withk(scores: Value, points: Value, centres: Value, indices: Value) -> Value:
    in_range = (indices >= 0) & (indices < points.size(1))
    at = indices.where(in_range, 0)
    differences = rows_of_batch(points, at) - rows_of_batch(centres, at[..., :1])
    mixed = (scores[..., None] * differences).sum(3)
    return mixed.where((in_range & in_range[..., :1])[..., None], 0).permute(0, 3, 1, 2)
