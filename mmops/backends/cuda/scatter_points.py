"""Dynamic scatter: a stable sort of the points by voxel, then a reduction of each run."""

import math

import torch
import triton.language as tl
from torch import Tensor

from mmops.backends.cuda import backend
from mmops.backends.cuda._points.groups import Groups, key_dtype, reduce_groups
from mmops.backends.cuda._runtime.arithmetic import load_widened
from mmops.backends.cuda._runtime.launch import FLOATS, block_for, blocks, kernel
from mmops.backends.cuda._runtime.tile_sizes import TILE_SIZES


@backend.kernel("dynamic_scatter", dtypes=FLOATS)
def dynamic_scatter(feats: Tensor, coors: Tensor, reduce_type: str) -> tuple[Tensor, ...]:
    ordered, members = _keys_of(coors).sort(stable=True)
    # The first run is that of the dropped points.
    _, runs, sizes = ordered.unique_consecutive(return_inverse=True, return_counts=True)
    bounds, voxels, channels = sizes.cumsum(0), len(sizes) - 1, feats.shape[1]
    voxel_of_point = torch.empty_like(runs).scatter_(0, members, runs - 1)[:-1].int()

    reduced, is_max = feats.new_empty((voxels, channels)), reduce_type == "max"
    winners = feats.new_empty((voxels, channels * is_max), dtype=torch.int32)
    reduce_groups(reduced, winners if is_max else None, feats, Groups(members, bounds), reduce_type)
    return reduced, coors[members[bounds[:-1]]], voxel_of_point, sizes[1:].int(), winners


@dynamic_scatter.backward(deterministic=True, stand_ins=True)
def dynamic_scatter_backward(
    grad_output: Tensor, feats: Tensor, coors: Tensor, reduce_type: str, saved: tuple[Tensor, ...]
) -> Tensor:
    voxel_of_point, counts, winners = saved
    (count, channels), (points, most_channels, warps) = feats.shape, TILE_SIZES["dynamic_scatter_backward"]
    grad_feats, block = (
        feats.new_empty(feats.shape),
        block_for(channels, most_channels, min(most_channels, 8)),
    )
    _gather_gradient[blocks(count, points) * blocks(channels, block)](
        grad_feats,
        grad_output,
        voxel_of_point,
        counts,
        winners if reduce_type == "max" else None,
        count,
        len(counts),
        channels,
        int(reduce_type == "mean"),
        points,
        block,
        num_warps=warps,
    )
    return grad_feats


def _keys_of(coors: Tensor) -> Tensor:
    """Return integers that sort as the rows do, with -1 for a dropped row, and one more -1 at the end."""
    largest = coors.amax(0)
    cells = math.prod(max(each, 0) + 1 for each in largest.tolist())
    if cells >= 2**63:
        ranks = coors.unique(dim=0, return_inverse=True)[1].where((coors >= 0).all(1), -1)
        return torch.cat([ranks, ranks.new_full((1,), -1)])
    keys, (block, _, warps) = (
        coors.new_empty(len(coors) + 1, dtype=key_dtype(cells)),
        TILE_SIZES["voxel_keys"],
    )
    _pack[blocks(len(keys), block)](keys, coors, largest, *coors.shape, block, num_warps=warps)
    return keys


@kernel
def _pack(
    keys: tl.tensor,
    coors: tl.tensor,
    largest: tl.tensor,
    count: tl.int64,
    columns: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    point = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    key, kept = tl.zeros((BLOCK,), tl.int64), point < count
    column = 0
    while column < columns:
        coordinate = tl.load(coors + point * columns + column, point < count, other=0)
        key = key * (tl.load(largest + column).to(tl.int64) + 1) + coordinate
        kept &= coordinate >= 0
        column += 1
    tl.store(keys + point, tl.where(kept, key, -1), point <= count)


@kernel
def _gather_gradient(
    grad_feats: tl.tensor,
    grad_output: tl.tensor,
    voxel_of_point: tl.tensor,
    counts: tl.tensor,
    winners: tl.tensor,
    count: tl.int64,
    voxels: tl.int32,
    channels: tl.int32,
    averages: tl.int32,
    POINTS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    across = tl.cdiv(channels, CHANNELS)
    point = (tl.program_id(0) // across).to(tl.int64) * POINTS + tl.arange(0, POINTS)[:, None]
    channel = tl.program_id(0) % across * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    voxel = tl.load(voxel_of_point + point, point < count, other=-1)
    kept = (voxel >= 0) & (voxel < voxels)
    at, mask = voxel.to(tl.int64) * channels + channel, kept & (channel < channels)
    gradient = load_widened(grad_output + at, mask)
    if winners is None:
        gradient /= tl.load(counts + voxel, kept & (averages != 0), other=1).to(gradient.dtype)
    else:
        gradient = tl.where(tl.load(winners + at, mask, other=-1) == point, gradient, 0.0)
    tl.store(grad_feats + point * channels + channel, gradient, (point < count) & (channel < channels))
