import math

from torch import Tensor

from mmops.backends.reference import backend
from mmops.backends.reference._chunks import summed_dtype
from mmops.backends.reference._distances import cloud_of_each_row


@backend.kernel("gather_points")
def gather_points(features: Tensor, indices: Tensor) -> Tensor:
    return _gathered(features.to(summed_dtype(features)), indices).to(features.dtype)


@backend.kernel("three_interpolate")
def three_interpolate(features: Tensor, indices: Tensor, weight: Tensor) -> Tensor:
    wide = features.to(summed_dtype(features))
    a, b, c = (_gathered(wide, indices[..., n]) * weight[:, None, :, n].to(wide.dtype) for n in range(3))
    return (a + b + c).to(features.dtype)


@backend.kernel("grouping_operation")
def grouping_operation(
    features: Tensor, indices: Tensor, counts: Tensor | None, index_counts: Tensor | None
) -> Tensor:
    if counts is None or index_counts is None:
        return gather_points.function(features, indices.flatten(1)).unflatten(2, indices.shape[1:])
    bounds = cloud_of_each_row(counts, index_counts, len(indices), len(features))
    starts, ends = (each[:, None] for each in bounds)
    valid = (indices >= 0) & (indices < ends - starts)
    rows = features.to(summed_dtype(features)).index_select(0, (starts + indices).where(valid, 0).flatten())
    otherwise = rows.new_zeros(indices.shape).where(indices == 0, math.nan)  # 0 pads an empty cloud.
    grouped = rows.unflatten(0, indices.shape).where(valid[..., None], otherwise[..., None])
    return grouped.transpose(1, 2).to(features.dtype)


def _gathered(features: Tensor, indices: Tensor) -> Tensor:
    valid = ((indices >= 0) & (indices < features.shape[2]))[:, None]
    at = indices[:, None].where(valid, 0).long().expand(-1, features.shape[1], -1)
    return features.gather(2, at).where(valid, math.nan)
