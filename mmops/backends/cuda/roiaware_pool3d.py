"""RoI-aware pooling. The pairs of a box and a point in it are listed, sorted stably by cell, and reduced."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from mmops.backends.cuda import backend
from mmops.backends.cuda._points.containment import load_box, load_points, locate, prepare
from mmops.backends.cuda._points.groups import (
    Groups,
    first_largest,
    for_each_group,
    key_dtype,
    members_from,
    own_group,
    reduce_groups,
)
from mmops.backends.cuda._runtime.arithmetic import divided, load_widened
from mmops.backends.cuda._runtime.launch import FLOATS, kernel
from mmops.backends.cuda._runtime.sums import Sums, add_to, fast_and_exact, largest
from mmops.backends.cuda._runtime.tile_sizes import TILE_SIZES


@backend.kernel("roiaware_pool3d", dtypes=FLOATS)
def roiaware_pool3d(
    rois: Tensor, points: Tensor, features: Tensor, out_size: Sequence[int], max_pts_per_voxel: int, mode: str
) -> Tensor:
    pooled = features.new_zeros((len(rois), *out_size, features.shape[1]))
    reduce_groups(pooled, None, features, _cells(rois, points, out_size, max_pts_per_voxel), mode)
    return pooled


@fast_and_exact(roiaware_pool3d, stand_ins=True)
def roiaware_pool3d_backward(
    grad_output: Tensor, rois: Tensor, points: Tensor, features: Tensor, *options: Any, exact: bool
) -> Tensor:
    out_size, max_pts_per_voxel, mode = options
    cells = _cells(rois, points, out_size, max_pts_per_voxel)
    # A point is in at most one cell of each box.
    sums = Sums(features.shape, features, largest(grad_output) * len(rois) if exact else None)
    for_each_group(
        _scatter_gradient,
        cells,
        features.shape[1],
        grad_output,
        *sums.tensors,
        features if mode == "max" else None,
    )
    return sums.total().to(features.dtype)


def _cells(rois: Tensor, points: Tensor, out_size: Sequence[int], max_pts_per_voxel: int) -> Groups:
    """Return the points of each occupied cell. A first pass over the cloud counts the pairs."""
    prepared, (block, _, warps) = prepare(rois, points), TILE_SIZES["scan_box"]
    scene = points.to(prepared.dtype), prepared, len(points), *out_size, block
    counts = points.new_empty(len(rois), dtype=torch.int64)
    _scan[len(rois)](counts, None, None, *scene, num_warps=warps)
    starts = F.pad(counts.cumsum(0), (1, 0))
    keys = points.new_empty(int(starts[-1]), dtype=key_dtype(len(rois) * math.prod(out_size)))
    members = torch.empty_like(keys, dtype=torch.int32)
    if len(keys):
        _scan[len(rois)](starts, keys, members, *scene, num_warps=warps)
    keys, order = keys.sort(stable=True)
    cells, sizes = keys.unique_consecutive(return_counts=True)
    return Groups(members[order], F.pad(sizes.cumsum(0), (1, 0)), cells, max_pts_per_voxel - 1)


@triton.jit
def _cell_along(offset: tl.tensor, side: tl.tensor, cells: tl.int32) -> tl.tensor:
    steps = divided(offset, divided(side, cells))
    # NaN, in a box of no height, gives 0.
    return tl.minimum(tl.where(steps > 0, tl.minimum(steps, 2147483648.0), 0.0).to(tl.int64), cells - 1)


@kernel
def _scan(
    tallies: tl.tensor,
    keys: tl.tensor,
    members: tl.tensor,
    points: tl.tensor,
    prepared: tl.tensor,
    count: tl.int64,
    cells_x: tl.int32,
    cells_y: tl.int32,
    cells_z: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """Count a box's points into `tallies`. Given `keys`, list them instead, from where `tallies` says."""
    own = tl.program_id(0).to(tl.int64)
    box = load_box(prepared, own)
    start, total = tl.full((), 0, tl.int64), tl.full((), 0, tl.int64)
    if keys is not None:
        total = tl.load(tallies + own)
    while start < count:
        point = start + tl.arange(0, BLOCK)
        x, y, z = load_points(points, point, point < count)
        inside, along, across = locate(x, y, z, box)
        if keys is not None:
            cell = own * cells_x + _cell_along(along + box.dx * 0.5, box.dx, cells_x)
            cell = cell * cells_y + _cell_along(across + box.dy * 0.5, box.dy, cells_y)
            cell = cell * cells_z + _cell_along(z - box.bottom, box.dz, cells_z)
            pair = total + tl.cumsum(inside.to(tl.int32), 0) - 1
            tl.store(keys + pair, cell, inside)
            tl.store(members + pair, point, inside)
        total += tl.sum(inside.to(tl.int32), 0)
        start += BLOCK
    if keys is None:
        tl.store(tallies + own, total)


@kernel
def _scatter_gradient(
    members: tl.tensor,
    bounds: tl.tensor,
    rows: tl.tensor,
    limit: tl.int32,
    channels: tl.int32,
    POINTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    grad_output: tl.tensor,
    floats: tl.tensor,
    integers: tl.tensor,
    scale: tl.tensor,
    features: tl.tensor,
) -> None:
    """Give a cell's gradient to its largest points; with no `features`, share it among them all."""
    group = own_group(members, bounds, rows, limit, channels, CHANNELS)
    real = group.channel < channels
    gradient = load_widened(grad_output + group.row * channels + group.channel, real)
    if features is not None:
        winner = first_largest(features, group, POINTS).to(tl.int64)
        add_to((floats, integers, scale), winner * channels + group.channel, gradient, real)
    else:
        share = tl.broadcast_to((gradient / group.count.to(gradient.dtype))[None, :], (POINTS, CHANNELS))
        first = tl.full((), 0, tl.int64)
        while first < group.count:
            _, at, mask = members_from(group, first, POINTS)
            add_to((floats, integers, scale), at, share, mask)
            first += POINTS
