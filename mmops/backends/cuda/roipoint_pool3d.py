"""Sampling the points in each box: a program for each box lists them, and then all rows are gathered."""

import torch
import triton.language as tl
from torch import Tensor

from mmops.backends.cuda import backend
from mmops.backends.cuda._points.containment import load_box, load_points, locate, prepare
from mmops.backends.cuda._runtime.arithmetic import load_widened
from mmops.backends.cuda._runtime.launch import FLOATS, blocks, kernel
from mmops.backends.cuda._runtime.tile_sizes import TILE_SIZES


@backend.kernel("roipoint_pool3d", dtypes=FLOATS)
def roipoint_pool3d(points: Tensor, features: Tensor, boxes: Tensor, samples: int) -> tuple[Tensor, Tensor]:
    prepared, (_, count, channels) = prepare(boxes, points), features.shape
    points, sizes = points.to(prepared.dtype), (count, boxes.shape[1], samples)
    chosen = points.new_empty((len(prepared), samples), dtype=torch.int32)
    found, is_empty = (points.new_empty(boxes.shape[:2], dtype=torch.int32) for _ in range(2))
    block, _, warps = TILE_SIZES["scan_box"]
    _choose[len(prepared)](chosen, found, is_empty, points, prepared, *sizes, block, num_warps=warps)

    pooled = features.new_empty((*boxes.shape[:2], samples, 3 + channels))
    block, width, warps = TILE_SIZES["roipoint_gather"]
    _gather[blocks(chosen.numel(), block)](
        pooled,
        points,
        features,
        chosen,
        found,
        chosen.numel(),
        *sizes,
        channels,
        block,
        width,
        num_warps=warps,
    )
    return pooled, is_empty


@kernel
def _choose(
    chosen: tl.tensor,
    found: tl.tensor,
    is_empty: tl.tensor,
    points: tl.tensor,
    prepared: tl.tensor,
    count: tl.int64,
    boxes: tl.int32,
    samples: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    own = tl.program_id(0).to(tl.int64)
    box, cloud = load_box(prepared, own), points + own // boxes * count * 3
    start, total = tl.full((), 0, tl.int64), tl.full((), 0, tl.int32)
    while (start < count) & (total < samples):
        point = start + tl.arange(0, BLOCK)
        x, y, z = load_points(cloud, point, point < count)
        inside, _, _ = locate(x, y, z, box)
        rank = total + tl.cumsum(inside.to(tl.int32), 0) - 1
        tl.store(chosen + own * samples + rank, point, inside & (rank < samples))
        total += tl.sum(inside.to(tl.int32), 0)
        start += BLOCK
    tl.store(found + own, total)
    tl.store(is_empty + own, (total == 0).to(tl.int32))


@kernel
def _gather(
    pooled: tl.tensor,
    points: tl.tensor,
    features: tl.tensor,
    chosen: tl.tensor,
    found: tl.tensor,
    rows: tl.int64,
    count: tl.int64,
    boxes: tl.int32,
    samples: tl.int32,
    channels: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    box = row // samples
    total = tl.load(found + box, row < rows, other=0)
    turn = (row - box * samples).to(tl.int32) % tl.maximum(total, 1)
    point = box // boxes * count + tl.load(chosen + box * samples + turn, total > 0, other=0)
    first = 0
    while first < 3 + channels:
        column = first + tl.arange(0, COLUMNS)[None, :]
        real = column < 3 + channels
        feature = load_widened(features + point * channels + column - 3, (total > 0) & real & (column >= 3))
        position = tl.load(points + point * 3 + column, (total > 0) & (column < 3), other=0.0)
        value = tl.where(column < 3, position.to(feature.dtype), feature)
        tl.store(pooled + row * (3 + channels) + column, value, (row < rows) & real)
        first += COLUMNS
