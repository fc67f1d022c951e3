"""The points within a radius of each centre (Qi et al., PointNet++, 2017)."""

from __future__ import annotations

import torch
from torch import Tensor

from mmops._core.op import Output, coordinate, index
from mmops._core.torch_op import TensorOp
from mmops.ops import _clouds
from mmops.ops._checks import as_float, as_int, check_tensor

__all__ = ["ball_query"]

_COUNTS = ("xyz_batch_cnt", "center_xyz_batch_cnt")


def _check(
    xyz: Tensor,
    centres: Tensor,
    counts: Tensor | None,
    centre_counts: Tensor | None,
    min_radius: float,
    max_radius: float,
    sample_num: int,
) -> None:
    if _clouds.are_stacked(_COUNTS, counts, centre_counts):
        check_tensor("xyz", xyz, ("N", 3))
        check_tensor("center_xyz", centres, ("M", 3), beside=xyz)
        _clouds.check_point_count("xyz", xyz.shape[0])
    else:
        _clouds.check_clouds(("xyz", "center_xyz"), xyz, centres)
    if not 0 <= min_radius < max_radius:
        raise ValueError(f"expected 0 <= min_radius < max_radius, got {min_radius} and {max_radius}")
    _clouds.check_sample_count("sample_num", sample_num)


def _check_counts(
    xyz: Tensor, centres: Tensor, counts: Tensor | None, centre_counts: Tensor | None, *_: float
) -> None:
    if xyz.dim() == 2:
        _clouds.check_counts(_COUNTS[0], counts, xyz)
        _clouds.check_counts(_COUNTS[1], centre_counts, centres)


def _no_hits(xyz: Tensor, centres: Tensor, *rest: int) -> Tensor:
    indices = centres.new_zeros(*centres.shape[:-1], rest[-1], dtype=torch.int32)
    if xyz.dim() == 2:
        indices[:, 0] = -1
    return indices


_op = TensorOp(
    "ball_query",
    tensors=[
        coordinate("xyz", "???"),
        coordinate("center_xyz", "???"),
        *(index(name, "?", optional=True) for name in _COUNTS),
    ],
    options="float min_radius, float max_radius, int sample_num",
    output=Output("???", like=torch.int32, grad=False),
    shape=lambda xyz, centres, *rest: (*centres.shape[:-1], rest[-1]),
    check=_check,
    check_values=_check_counts,
    empty=_no_hits,
)


@_op.function
def ball_query(
    min_radius: float,
    max_radius: float,
    sample_num: int,
    xyz: Tensor,
    center_xyz: Tensor,
    xyz_batch_cnt: Tensor | None = None,
    center_xyz_batch_cnt: Tensor | None = None,
) -> Tensor:
    """Find the first points, by index, at a distance `min_radius <= d < max_radius` from each centre.

    A point at the centre itself always counts. A row with too few hits repeats its first.

    Args:
        min_radius: The ball's inner radius.
        max_radius: Its outer radius.
        sample_num: Indices for each centre.
        xyz: Clouds, `(B, N, 3)`; with counts, stacked end to end as `(N, 3)`.
        center_xyz: Centres, `(B, M, 3)`; with counts, `(M, 3)`.
        xyz_batch_cnt: `(B,)`, the points of each stacked cloud.
        center_xyz_batch_cnt: `(B,)`, the centres of each stacked cloud.

    Returns:
        int32 `(B, M, sample_num)`, zeros where nothing is hit. Stacked, `(M, sample_num)`: indices count
        within their cloud, and a row with no hit is -1, then zeros.
    """
    radii = as_float("min_radius", min_radius), as_float("max_radius", max_radius)
    return _op(xyz, center_xyz, xyz_batch_cnt, center_xyz_batch_cnt, *radii, as_int("sample_num", sample_num))
