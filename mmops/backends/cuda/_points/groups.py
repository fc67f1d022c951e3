"""Reducing the features of groups of points, which a stable sort has made neighbours.

A program owns a group and a block of channels, so nothing is added atomically and results repeat.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmops.backends.cuda._runtime.arithmetic import load_widened, zero_sums
from mmops.backends.cuda._runtime.launch import Launcher, block_for, blocks, kernel
from mmops.backends.cuda._runtime.tile_sizes import TILE_SIZES

_NOBODY = tl.constexpr(2**31 - 1)


class Groups(NamedTuple):
    """Group g is the first `limit` of `members[bounds[g] : bounds[g + 1]]`, which are rising points.

    Attributes:
        rows: Each group's row in the result; None if that is its number.
    """

    members: Tensor
    bounds: Tensor
    rows: Tensor | None = None
    limit: int = 2**31 - 1


class Group(NamedTuple):
    """What one program reduces. `members` points to the first of `count`."""

    members: tl.tensor
    count: tl.tensor
    row: tl.tensor
    channel: tl.tensor
    channels: tl.tensor


def key_dtype(keys: int) -> torch.dtype:
    """Return the dtype for so many different keys. A radix sort of int32 takes half the passes."""
    return torch.int32 if keys < 2**31 else torch.int64


def for_each_group(launcher: Launcher, groups: Groups, channels: int, *args: object) -> None:
    """Launch a kernel that takes the fields of `groups`, `channels`, the tile's two sizes and `args`."""
    points, most_channels, warps = TILE_SIZES["reduce_groups"]
    block = block_for(channels, most_channels, min(most_channels, 8))
    if programs := (len(groups.bounds) - 1) * blocks(channels, block):
        launcher[programs](*groups, channels, points, block, *args, num_warps=warps)


def reduce_groups(result: Tensor, winners: Tensor | None, features: Tensor, groups: Groups, how: str) -> None:
    """Write each group's row of `result`. For "max", any `winners` get the points that gave the maxima."""
    for_each_group(
        _reduce, groups, features.shape[1], result, winners, features, int(how != "sum"), how == "max"
    )


@triton.jit
def own_group(
    members: tl.tensor,
    bounds: tl.tensor,
    rows: tl.tensor,
    limit: tl.int32,
    channels: tl.int32,
    CHANNELS: tl.constexpr,
) -> Group:
    per_group = tl.cdiv(channels, CHANNELS)
    group = (tl.program_id(0) // per_group).to(tl.int64)
    channel = tl.program_id(0) % per_group * CHANNELS + tl.arange(0, CHANNELS)
    start = tl.load(bounds + group)
    count = tl.minimum(tl.load(bounds + group + 1) - start, limit)
    if rows is not None:
        group = tl.load(rows + group).to(tl.int64)
    return Group(members + start, count, group, channel, channels)


@triton.jit
def members_from(group: Group, first: tl.tensor, POINTS: tl.constexpr) -> tl.tuple:
    """Return a column of members, the offsets of their features, and the mask of those."""
    turn = first + tl.arange(0, POINTS)[:, None]
    point = tl.load(group.members + turn, turn < group.count, other=0).to(tl.int64)
    channel = group.channel[None, :]
    return point, point * group.channels + channel, (turn < group.count) & (channel < group.channels)


@triton.jit
def first_largest(features: tl.tensor, group: Group, POINTS: tl.constexpr) -> tl.tensor:
    """Return, for each channel, the first point with the largest feature. NaN is largest."""
    best = zero_sums((POINTS, group.channel.shape[0]), features) - float("inf")
    winner = tl.full(best.shape, _NOBODY, tl.int32)
    first = tl.full((), 0, tl.int64)
    while first < group.count:
        point, at, mask = members_from(group, first, POINTS)
        value = load_widened(features + at, mask)
        wins = mask & ((first == 0) | (~(value <= best) & (best == best)))
        best, winner = tl.where(wins, value, best), tl.where(wins, point.to(tl.int32), winner)
        first += POINTS
    is_nan = best != best
    first_nan = tl.min(tl.where(is_nan, winner, _NOBODY), 0)
    largest = tl.max(tl.where(is_nan, -float("inf"), best), 0)
    first_number = tl.min(tl.where(best == largest[None, :], winner, _NOBODY), 0)
    return tl.where(first_nan < _NOBODY, first_nan, first_number)


@kernel
def _reduce(
    members: tl.tensor,
    bounds: tl.tensor,
    rows: tl.tensor,
    limit: tl.int32,
    channels: tl.int32,
    POINTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    result: tl.tensor,
    winners: tl.tensor,
    features: tl.tensor,
    averages: tl.int32,
    MAX: tl.constexpr,
) -> None:
    group = own_group(members, bounds, rows, limit, channels, CHANNELS)
    own, real = group.row * channels + group.channel, group.channel < channels
    if MAX:
        winner = first_largest(features, group, POINTS)
        tl.store(result + own, tl.load(features + winner.to(tl.int64) * channels + group.channel, real), real)
        if winners is not None:
            tl.store(winners + own, winner, real)
    else:
        sums = zero_sums((POINTS, CHANNELS), features)
        first = tl.full((), 0, tl.int64)
        while first < group.count:
            _, at, mask = members_from(group, first, POINTS)
            sums += load_widened(features + at, mask)
            first += POINTS
        tl.store(result + own, tl.sum(sums, 0) / tl.where(averages != 0, group.count, 1).to(sums.dtype), real)
