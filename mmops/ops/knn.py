"""The k nearest neighbours."""

from __future__ import annotations

import torch
from torch import Tensor

from mmops._core.op import Output, coordinate
from mmops._core.torch_op import TensorOp
from mmops.ops import _clouds
from mmops.ops._checks import as_bool, as_int, check_tensor

__all__ = ["knn"]


def _check(xyz: Tensor, centres: Tensor, k: int) -> None:
    _clouds.check_clouds(("xyz", "center_xyz"), xyz, centres, columns="D")
    _clouds.check_sample_count("k", k)


_op = TensorOp(
    "knn",
    tensors=[coordinate("xyz", "???"), coordinate("center_xyz", "???")],
    options="int k",
    output=Output("???", like=torch.int32, grad=False),
    shape=lambda xyz, centres, k: (centres.shape[0], k, centres.shape[1]),
    check=_check,
)


@_op.function
def knn(k: int, xyz: Tensor, center_xyz: Tensor | None = None, transposed: bool = False) -> Tensor:
    """Find each centre's `k` nearest points, the nearest first. Of equally near ones, the lower index leads.

    Args:
        k: Neighbours for each centre.
        xyz: Clouds, `(B, N, D)`. D is usually 3, and DGCNN searches among features.
        center_xyz: Centres, `(B, M, D)`. Default: `xyz`.
        transposed: Whether they come as `(B, D, N)` and `(B, D, M)`.

    Returns:
        int32 `(B, k, M)`, padded with 0 where a cloud has fewer than `k` points.
    """
    centres = xyz if center_xyz is None else center_xyz
    if as_bool("transposed", transposed):
        check_tensor("xyz", xyz, ("B", "D", "N"))
        check_tensor("center_xyz", centres, (xyz.shape[0], xyz.shape[1], "M"))
        xyz, centres = xyz.transpose(1, 2), centres.transpose(1, 2)
    return _op(xyz, centres, as_int("k", k))
