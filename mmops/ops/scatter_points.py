"""Reducing the features of each voxel's points (Zhou et al., End-to-End Multi-View Fusion, 2019)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mmops._core.op import Output, feature, index
from mmops._core.torch_op import TensorOp
from mmops.ops._checks import INTEGER_DTYPES, as_bool, as_choice, check_tensor
from mmops.ops._scans import check_points

__all__ = ["DynamicScatter", "Scattered", "dynamic_scatter", "dynamic_scatter_with_map"]

_REDUCTIONS = ("max", "mean", "sum")


def _check(feats: Tensor, coors: Tensor, reduce_type: str) -> None:
    check_points("feats", feats, ("N", "C"))
    check_tensor("coors", coors, (feats.shape[0], "D"), dtypes=INTEGER_DTYPES, beside=feats)
    if feats.shape[1] == 0 or coors.shape[1] == 0:
        raise ValueError(f"feats and coors must have columns, got {feats.shape[1]} and {coors.shape[1]}")
    if reduce_type not in _REDUCTIONS:
        raise ValueError(f"reduce_type must be one of {_REDUCTIONS}, got {reduce_type!r}")


def _shapes(feats: Tensor, coors: Tensor, reduce_type: str) -> tuple[tuple[int | str, ...], ...]:
    count, channels = feats.shape
    winners = channels if reduce_type == "max" else 0
    return ("voxels", channels), ("voxels", coors.shape[1]), (count,), ("voxels",), ("voxels", winners)


# Backward reads the last three results: each point's voxel, the voxels' counts of points, and, for "max",
# the point that gave each maximum.
_op = TensorOp(
    "dynamic_scatter",
    family="scatter_points",
    tensors=[
        feature("feats", "??", grad=True, saved=False),
        index("coors", "??", dtype=(torch.int32, torch.int64)),
    ],
    options="str reduce_type",
    output=(
        Output("??", like="feats"),
        Output("??", like="coors"),
        Output("?", like=torch.int32, saved=True),
        Output("?", like=torch.int32, saved=True),
        Output("??", like=torch.int32, saved=True),
    ),
    shape=_shapes,
    check=_check,
    waits_for_host=True,
)


class Scattered(NamedTuple):
    """The results of `dynamic_scatter`, and how the points map to them.

    Attributes:
        voxel_of_point: `(N,)` int32: a row of `feats` and `coors`, or -1 for a dropped point.
        counts: `(V,)` int32: each voxel's number of points.
    """

    feats: Tensor
    coors: Tensor
    voxel_of_point: Tensor
    counts: Tensor


def dynamic_scatter_with_map(feats: Tensor, coors: Tensor, reduce_type: str = "max") -> Scattered:
    """As `dynamic_scatter`, with what it takes to hand each voxel's feature back to its points."""
    return Scattered(*_op(feats, coors, as_choice("reduce_type", reduce_type, _REDUCTIONS))[:4])


@_op.function
def dynamic_scatter(feats: Tensor, coors: Tensor, reduce_type: str = "max") -> tuple[Tensor, Tensor]:
    """Reduce the rows of `feats` that have equal rows of `coors`.

    Args:
        feats: `(N, C)`.
        coors: `(N, D)` integers, such as batch, z, y, x. A point with a negative one is dropped.
        reduce_type: "max", "mean" or "sum". Of equal maxima the first gets the gradient, and NaN is largest.

    Returns:
        The voxels' features, `(V, C)`, and their coordinates, `(V, D)`, sorted by the first column, then the
        second, and so on.
    """
    voxels = dynamic_scatter_with_map(feats, coors, reduce_type)
    return voxels.feats, voxels.coors


class DynamicScatter(nn.Module):
    """`dynamic_scatter` by the mean if `average_points`, else by the maximum. The grid is only stored."""

    def __init__(
        self, voxel_size: Sequence[float], point_cloud_range: Sequence[float], average_points: bool
    ) -> None:
        super().__init__()
        self.voxel_size, self.point_cloud_range = voxel_size, point_cloud_range
        self.average_points = as_bool("average_points", average_points)

    def forward(self, points: Tensor, coors: Tensor) -> tuple[Tensor, Tensor]:
        """`coors` is z, y, x, with or without a leading batch column, whose rows may come in any order."""
        return dynamic_scatter(points, coors, "mean" if self.average_points else "max")

    forward_single = forward

    def extra_repr(self) -> str:
        return (
            f"voxel_size={self.voxel_size}, point_cloud_range={self.point_cloud_range}, "
            f"average_points={self.average_points}"
        )
