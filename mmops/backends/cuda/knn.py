"""Nearest neighbours, by measuring to every point.

For up to three, a lane keeps its own centre's in order. For more, a row of a tile keeps them in any order,
and sorts them at the end.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmops.backends.cuda import backend
from mmops.backends.cuda._points.clouds import NO_POINT, load_points, squared_distances, squared_length
from mmops.backends.cuda._runtime.arithmetic import is_finite
from mmops.backends.cuda._runtime.launch import FLOATS, NO_SPILLS, block_for, blocks, kernel
from mmops.backends.cuda._runtime.tile_sizes import TILE_SIZES

_INF = tl.constexpr(float("inf"))
# How many neighbours a row keeps at a time. More take further passes over the cloud.
_FEWEST_KEPT, _MOST_KEPT = 32, 128


@backend.kernel("knn", dtypes=FLOATS)
def knn(xyz: Tensor, centres: Tensor, k: int) -> Tensor:
    (clouds, rows, axes), dtype = centres.shape, torch.promote_types(xyz.dtype, centres.dtype)
    found = centres.new_empty(clouds, k, rows, dtype=torch.int32)
    points = xyz if axes == 3 else xyz.transpose(1, 2).contiguous()
    arguments = points.to(dtype), centres.to(dtype), xyz.shape[1], rows, k
    if k <= 3 and axes == 3:
        block, _, warps = TILE_SIZES["three_nearest"]
        _three_nearest[clouds * blocks(rows, block)](found, None, *arguments, block, num_warps=warps)
    else:
        tile = TILE_SIZES["many_nearest" if axes == 3 else "nearest_features"]
        constants = axes, axes == 3, tile.rows, tile.columns, block_for(k, _MOST_KEPT, _FEWEST_KEPT)
        programs = clouds * blocks(rows, tile.rows)
        _many_nearest[programs](found, *arguments, *constants, num_warps=tile.warps, **NO_SPILLS)
    return found


@backend.kernel("three_nn", dtypes=FLOATS)
def three_nn(target: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    (clouds, rows, _), dtype = target.shape, torch.promote_types(target.dtype, source.dtype)
    distances, found = target.new_empty(target.shape), target.new_empty(target.shape, dtype=torch.int32)
    arguments = source.to(dtype), target.to(dtype), source.shape[1], rows, 3
    block, _, warps = TILE_SIZES["three_nearest"]
    _three_nearest[clouds * blocks(rows, block)](found, distances, *arguments, block, num_warps=warps)
    return distances, found


@triton.jit
def _own_rows(rows: tl.int32, ROWS: tl.constexpr) -> tl.tuple:
    """Return this program's cloud, and its centres' rows in that cloud."""
    per_cloud = tl.cdiv(rows, ROWS)
    cloud = (tl.program_id(0) // per_cloud).to(tl.int64)
    row = tl.program_id(0) % per_cloud * ROWS + tl.arange(0, ROWS)
    return cloud, row


@kernel
def _three_nearest(
    found: tl.tensor,
    distances: tl.tensor,
    xyz: tl.tensor,
    center_xyz: tl.tensor,
    size: tl.int32,
    rows: tl.int32,
    k: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """With `distances` the results are `(B, M, 3)`, and without them `(B, k, M)`."""
    cloud, row = _own_rows(rows, BLOCK)
    x, y, z = load_points(center_xyz + cloud * rows * 3, row, row < rows)
    xyz += cloud * size * 3
    d0 = tl.full((BLOCK,), _INF, x.dtype)
    i0 = tl.zeros((BLOCK,), tl.int32)
    d1, d2, i1, i2 = d0, d0, i0, i0
    for point in range(size):
        d = squared_length(x - tl.load(xyz), y - tl.load(xyz + 1), z - tl.load(xyz + 2))
        xyz += 3
        i2, d2 = (
            tl.where(d < d1, i1, tl.where(d < d2, point, i2)),
            tl.where(d < d1, d1, tl.where(d < d2, d, d2)),
        )
        i1, d1 = (
            tl.where(d < d0, i0, tl.where(d < d1, point, i1)),
            tl.where(d < d0, d0, tl.where(d < d1, d, d1)),
        )
        i0, d0 = tl.where(d < d0, point, i0), tl.where(d < d0, d, d0)
    indices, squares = (i0, i1, i2), (d0, d1, d2)
    for rank in tl.static_range(3):
        if distances is None:
            tl.store(found + (cloud * k + rank) * rows + row, indices[rank], (row < rows) & (rank < k))
        else:
            at = (cloud * rows + row) * 3 + rank
            distance = tl.where(
                is_finite(x) & is_finite(y) & is_finite(z), tl.sqrt(squares[rank]), float("nan")
            )
            tl.store(found + at, indices[rank], row < rows)
            tl.store(distances + at, distance, row < rows)


@triton.jit
def _first_at(squares: tl.tensor, least: tl.tensor, points: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(squares == least[:, None], points, NO_POINT), 1)


@triton.jit
def _merged(kept: tl.tensor, indices: tl.tensor, squares: tl.tensor, points: tl.tensor) -> tl.tuple:
    """Let a tile's points, the nearest first, displace the furthest kept. Their indices are the higher."""
    least, worst = tl.min(squares, 1), tl.max(kept, 1)
    improving = tl.sum((least < worst).to(tl.int32))
    while improving > 0:
        entering = _first_at(squares, least, points)[:, None]
        leaving = tl.max(tl.where(kept == worst[:, None], indices, -NO_POINT), 1)
        displaced = (indices == leaving[:, None]) & (least < worst)[:, None]
        kept, indices = tl.where(displaced, least[:, None], kept), tl.where(displaced, entering, indices)
        squares = tl.where(points == entering, _INF, squares)
        least, worst = tl.min(squares, 1), tl.max(kept, 1)
        improving = tl.sum((least < worst).to(tl.int32))
    return kept, indices


@kernel
def _many_nearest(
    found: tl.tensor,
    xyz: tl.tensor,
    center_xyz: tl.tensor,
    size: tl.int32,
    rows: tl.int32,
    k: tl.int32,
    axes: tl.int32,
    IS_XYZ: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    KEPT: tl.constexpr,
) -> None:
    """Each pass finds the `KEPT` neighbours after the last written. Unless xyz, a cloud is `(D, N)`."""
    cloud, row = _own_rows(rows, ROWS)
    xyz += cloud * size * axes
    center_xyz += cloud * rows * axes
    if IS_XYZ:
        centres = load_points(center_xyz, row, row < rows)
    slots = tl.arange(0, KEPT)[None, :] + tl.zeros((ROWS, KEPT), tl.int32)
    last_square, last_index = tl.zeros((ROWS,), xyz.dtype.element_ty), tl.full((ROWS,), -1, tl.int32)
    for done in range(0, k, KEPT):
        # Empty slots have distinct indices too, and those past k are too near ever to be displaced.
        kept, indices = tl.where(slots < k - done, _INF, -1.0).to(xyz.dtype.element_ty), -1 - slots
        for start in range(0, size, COLUMNS):
            points = start + tl.arange(0, COLUMNS)
            if IS_XYZ:
                squares = squared_distances(centres, load_points(xyz, points, points < size))
            else:
                squares = tl.zeros((ROWS, COLUMNS), xyz.dtype.element_ty)
                for axis in range(axes):
                    own = tl.load(center_xyz + row.to(tl.int64) * axes + axis, row < rows, _INF)[:, None]
                    others = tl.load(xyz + axis * size.to(tl.int64) + points, points < size, _INF)[None, :]
                    squares += (own - others) * (own - others)
            is_tied_later = (squares == last_square[:, None]) & (points[None, :] > last_index[:, None])
            squares = tl.where((squares > last_square[:, None]) | is_tied_later, squares, _INF)
            kept, indices = _merged(kept, indices, squares, points[None, :])
        kept = tl.where(kept < 0, _INF, kept)
        for rank in range(done, tl.minimum(done + KEPT, k)):
            last_square = tl.min(kept, 1)
            last_index = _first_at(kept, last_square, indices)
            kept = tl.where(indices == last_index[:, None], _INF, kept)
            tl.store(
                found + (cloud * k + rank) * rows + row,
                tl.where(last_square < _INF, last_index, 0),
                row < rows,
            )
