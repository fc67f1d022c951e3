"""RoI-aware pooling of a point cloud (Shi et al., From Points to Parts, 2020)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from mmops._core.op import Output, coordinate, feature
from mmops._core.torch_op import TensorOp
from mmops.ops._checks import as_choice, as_int, check_tensor
from mmops.ops._scans import INT32_MAX, as_numbers, check_points

__all__ = ["RoIAwarePool3d", "roiaware_pool3d"]

_MODES = ("max", "avg")


def _check(
    rois: Tensor, pts: Tensor, pts_feature: Tensor, out_size: Sequence[int], max_pts_per_voxel: int, mode: str
) -> None:
    check_tensor("rois", rois, ("T", 7))
    check_points("pts", pts, ("N", 3), beside=rois)
    check_tensor("pts_feature", pts_feature, (pts.shape[0], "C"), beside=rois)
    _check_options(out_size, max_pts_per_voxel, mode)


def _check_options(out_size: Sequence[int], max_pts_per_voxel: int, mode: str) -> None:
    if len(out_size) != 3 or min(out_size) < 1 or math.prod(out_size) > INT32_MAX:
        raise ValueError(f"out_size must be 3 positive sizes with a product below 2**31, got {out_size}")
    if max_pts_per_voxel < 2:
        raise ValueError(
            f"max_pts_per_voxel must be at least 2, which pools one point, got {max_pts_per_voxel}"
        )
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {_MODES}, got {mode!r}")


_op = TensorOp(
    "roiaware_pool3d",
    tensors=[
        coordinate("rois", "??"),
        coordinate("pts", "??"),
        feature("pts_feature", "??", grad=True, saved=lambda *args: args[5] == "max"),
    ],
    options="int[] out_size, int max_pts_per_voxel, str mode",
    output=Output("?????", like="pts_feature"),
    shape=lambda rois, pts, pts_feature, out_size, *_: (rois.shape[0], *out_size, pts_feature.shape[1]),
    check=_check,
    waits_for_host=True,
)


def _options(out_size: Any, max_pts_per_voxel: Any, mode: Any) -> tuple[list[int], int, str]:
    return (
        as_numbers("out_size", out_size, 3, as_int),
        min(as_int("max_pts_per_voxel", max_pts_per_voxel), INT32_MAX),
        # mmcv's autograd Function takes the mode by its number.
        _MODES[mode] if type(mode) is int and mode in (0, 1) else as_choice("mode", mode, _MODES),
    )


@_op.function
def roiaware_pool3d(
    rois: Tensor,
    pts: Tensor,
    pts_feature: Tensor,
    out_size: int | Sequence[int],
    max_pts_per_voxel: int = 128,
    mode: str = "max",
) -> Tensor:
    """Cut each box into cells along its own axes, and pool the features of the points in each cell.

    Args:
        rois: `(T, 7)`, as the boxes of `points_in_boxes_part`. They get no gradient.
        pts: `(N, 3)`. They get no gradient.
        pts_feature: `(N, C)`.
        out_size: Cells along the box's x, y and z; or one number for all.
        max_pts_per_voxel: A cell pools its first `max_pts_per_voxel - 1` points.
        mode: "max" or "avg". Of equal maxima the first gets the gradient, and NaN is largest.

    Returns:
        `(T, x, y, z, C)`. A cell with no point is 0.
    """
    return _op(rois, pts, pts_feature, *_options(out_size, max_pts_per_voxel, mode))


class RoIAwarePool3d(nn.Module):
    """`roiaware_pool3d` with its options stored."""

    def __init__(
        self, out_size: int | Sequence[int], max_pts_per_voxel: int = 128, mode: str = "max"
    ) -> None:
        super().__init__()
        _check_options(*_options(out_size, max_pts_per_voxel, mode))
        self.out_size, self.max_pts_per_voxel, self.mode = out_size, max_pts_per_voxel, mode

    def forward(self, rois: Tensor, pts: Tensor, pts_feature: Tensor) -> Tensor:
        return roiaware_pool3d(rois, pts, pts_feature, self.out_size, self.max_pts_per_voxel, self.mode)

    def extra_repr(self) -> str:
        return f"out_size={self.out_size}, max_pts_per_voxel={self.max_pts_per_voxel}, mode={self.mode!r}"
