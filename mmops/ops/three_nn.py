"""The three nearest neighbours, from which PointNet++ interpolates."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from mmops._core.op import Output, coordinate
from mmops._core.torch_op import TensorOp
from mmops.ops import _clouds
from mmops.ops.knn import knn

__all__ = ["three_nn"]


def _no_neighbours(target: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    distances = target.new_full(target.shape, math.inf).where(target.isfinite().all(2, True), math.nan)
    return distances.contiguous(), target.new_zeros(target.shape, dtype=torch.int32)


_op = TensorOp(
    "three_nn",
    tensors=[coordinate("target", "???"), coordinate("source", "???")],
    output=(Output("???", like="target", grad=False), Output("???", like=torch.int32)),
    shape=lambda target, source: (tuple(target.shape), tuple(target.shape)),
    family="knn",
    check=lambda target, source: _clouds.check_clouds(("source", "target"), source, target),
    empty=_no_neighbours,
)


@_op.function
def three_nn(target: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    """Find each target's three nearest source points, the nearest first.

    Args:
        target: `(B, M, 3)`. If both have further columns, as in SA-SSD, those count toward the distance.
        source: `(B, N, 3)`.

    Returns:
        Distances and int32 indices, both `(B, M, 3)`, padded with inf and 0 where a cloud has fewer than
        three points. The distances are not squared, and have no gradient.
    """
    if isinstance(source, Tensor) and source.dim() == 3 and source.shape[2] > 3:
        return _by_all_columns(target, source)
    return _op(target, source)


def _by_all_columns(target: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    _clouds.check_clouds(("source", "target"), source, target, "D")
    indices = knn(3, source, target).transpose(1, 2).contiguous()
    dtype = torch.promote_types(torch.promote_types(target.dtype, source.dtype), torch.float32)
    # With one more row, the index that pads can be read even in an empty cloud.
    rows = torch.nn.functional.pad(source.detach().to(dtype), (0, 0, 0, 1))
    nearest = rows[torch.arange(len(rows), device=rows.device)[:, None, None], indices.long()]
    distances = (nearest - target.detach()[:, :, None]).norm(dim=3)
    found = torch.arange(3, device=source.device) < source.isfinite().all(2).sum(1)[:, None, None]
    distances = distances.where(found, math.inf).where(target.isfinite().all(2, True), math.nan)
    return distances.to(target.dtype), indices
