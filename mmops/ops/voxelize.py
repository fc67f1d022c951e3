"""Sorting points into the cells of a grid (Zhou and Tuzel, VoxelNet, 2018)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mmops._core.op import Output, coordinate
from mmops._core.torch_op import TensorOp
from mmops.ops._checks import as_bool, as_float, as_int
from mmops.ops._scans import INT32_MAX, as_numbers, check_points

__all__ = ["Voxelization", "dynamic_voxelization", "voxelization"]

_GRID = "float[] voxel_size, float[] origin, int[] grid_size"
_MOST_CELLS = 2**62  # A cell's number is an int64.
_SMALLEST_FLOAT32, _LARGEST_FLOAT32 = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max


def _check(
    points: Tensor,
    voxel_size: Sequence[float],
    origin: Sequence[float],
    grid_size: Sequence[int],
    *limits: int,
) -> None:
    check_points("points", points, ("N", "C"))
    if points.shape[1] < 3:
        raise ValueError(f"points must have at least 3 columns, x, y and z, got shape {tuple(points.shape)}")
    if not len(voxel_size) == len(origin) == len(grid_size) == 3:
        raise ValueError(f"a grid must have 3 axes, got {voxel_size}, {origin} and {grid_size}")
    _check_grid_size(grid_size)
    if limits and min(limits) < 1:
        raise ValueError(f"max_points and max_voxels must be positive or -1, got {limits[0]} and {limits[1]}")


def _check_grid_size(grid_size: Sequence[int]) -> None:
    if min(grid_size) < 1 or max(grid_size) > INT32_MAX or math.prod(grid_size) > _MOST_CELLS:
        raise ValueError(
            "the range must hold from 1 to 2**31 - 1 voxels along each axis, and at most 2**62 in all, "
            f"got {' x '.join([str(each) for each in grid_size])}"
        )


_hard = TensorOp(
    "voxelization",
    family="voxelize",
    tensors=[coordinate("points", "??")],
    options=f"{_GRID}, int max_points, int max_voxels",
    output=(Output("???", like="points"), Output("??", like=torch.int32), Output("?", like=torch.int32)),
    shape=lambda points, *options: (("voxels", options[3], points.shape[1]), ("voxels", 3), ("voxels",)),
    check=_check,
    waits_for_host=True,
)
_dynamic = TensorOp(
    "dynamic_voxelization",
    family="voxelize",
    tensors=[coordinate("points", "??")],
    options=_GRID,
    output=Output("??", like=torch.int32),
    shape=lambda points, *_: (points.shape[0], 3),
    check=_check,
)


def _float32(value: float) -> float:
    """Round as a cast to float32 does, in steps that `torch.compile` folds into a constant."""
    fraction, exponent = math.frexp(value)
    return math.ldexp(round(fraction * 2**24), exponent - 24)


def _as_length(name: str, value: Any) -> float:
    return _float32(as_float(name, value, -_LARGEST_FLOAT32, _LARGEST_FLOAT32))


def _grid(voxel_size: Any, bounds: Any, bounds_name: str) -> tuple[list[float], list[float], list[int]]:
    """Return the size of a voxel, the lowest corner, and the count of voxels, each as x, y, z."""
    sizes = as_numbers("voxel_size", voxel_size, 3, _as_length)
    if min(sizes) < _SMALLEST_FLOAT32:
        raise ValueError(f"voxel_size must be positive, got {voxel_size!r}")
    ends = as_numbers(bounds_name, bounds, 6, _as_length)
    counts = [_float32(_float32(ends[3 + axis] - ends[axis]) / sizes[axis]) for axis in range(3)]
    grid_size = [math.floor(count + 0.5) for count in counts]
    _check_grid_size(grid_size)
    return sizes, ends[:3], grid_size


@_dynamic.function
def dynamic_voxelization(points: Tensor, voxel_size: Sequence[float], coors_range: Sequence[float]) -> Tensor:
    """Return each point's cell as int32 z, y, x, `(N, 3)`, or three -1s. See `voxelization`."""
    return _dynamic(points, *_grid(voxel_size, coors_range, "coors_range"))


@_hard.function
def voxelization(
    points: Tensor,
    voxel_size: Sequence[float],
    coors_range: Sequence[float],
    max_points: int = 35,
    max_voxels: int = 20000,
    deterministic: bool = True,
) -> Any:
    """Gather the points of each occupied cell of a grid.

    A point lies in the cell `floor((point - low) / size)` of `round((high - low) / size)`, in float32 for
    any dtype. One outside the grid, or with a NaN coordinate, is dropped. There is no gradient.

    Args:
        points: `(N, C)`: x, y, z, then any further columns.
        voxel_size: Along x, y and z.
        coors_range: The lowest x, y and z, then the highest.
        max_points: A voxel keeps its first so many points.
        max_voxels: The first so many voxels to appear are kept. Later points still fill those.
        deterministic: Has no effect: the result is always the same.

    Returns:
        In order of first appearance, the voxels' points padded with zeros, `(V, max_points, C)`; their cells
        as int32 z, y, x, `(V, 3)`; and their int32 counts of points, `(V,)`. If either limit is -1, only each
        point's cell, `(N, 3)`, which is three -1s for a dropped point.
    """
    as_bool("deterministic", deterministic)
    max_points, max_voxels = as_int("max_points", max_points, -1, INT32_MAX), as_int("max_voxels", max_voxels)
    grid = _grid(voxel_size, coors_range, "coors_range")
    if max_points == -1 or max_voxels == -1:
        return _dynamic(points, *grid)
    return _hard(points, *grid, max_points, min(max_voxels, INT32_MAX))


class Voxelization(nn.Module):
    """`voxelization` with its options stored. `max_voxels` may be a pair: in training, and in evaluation.

    Attributes:
        grid_size: The count of voxels along x, y and z, as a tensor.
    """

    def __init__(
        self,
        voxel_size: Sequence[float],
        point_cloud_range: Sequence[float],
        max_num_points: int,
        max_voxels: int | Sequence[int] = 20000,
        deterministic: bool = True,
    ) -> None:
        super().__init__()
        self.voxel_size = as_numbers("voxel_size", voxel_size, 3, as_float)
        self.point_cloud_range = as_numbers("point_cloud_range", point_cloud_range, 6, as_float)
        self.max_num_points = as_int("max_num_points", max_num_points, -1, INT32_MAX)
        self.max_voxels = tuple(as_numbers("max_voxels", max_voxels, 2, as_int))
        self.deterministic = as_bool("deterministic", deterministic)
        x, y, z = _grid(voxel_size, point_cloud_range, "point_cloud_range")[2]
        self.grid_size, self.pcd_shape = torch.tensor([x, y, z]), [1, y, x]

    def forward(self, input: Tensor) -> Any:
        max_voxels = self.max_voxels[0 if self.training else 1]
        return voxelization(
            input,
            self.voxel_size,
            self.point_cloud_range,
            self.max_num_points,
            max_voxels,
            self.deterministic,
        )

    def extra_repr(self) -> str:
        return (
            f"voxel_size={self.voxel_size}, point_cloud_range={self.point_cloud_range}, "
            f"max_num_points={self.max_num_points}, max_voxels={self.max_voxels}"
        )
