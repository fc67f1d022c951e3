"""Ball query: a few centres scan their points in order, a tile at a time, until each is full."""

import torch
import triton.language as tl
from torch import Tensor

from mmops.backends.cuda import backend
from mmops.backends.cuda._points.clouds import NO_POINT, cloud_ranges, load_points, squared_distances
from mmops.backends.cuda._runtime.arithmetic import scalar_like
from mmops.backends.cuda._runtime.launch import FLOATS, blocks, index_type, kernel
from mmops.backends.cuda._runtime.tile_sizes import TILE_SIZES


@backend.kernel("ball_query", dtypes=FLOATS)
def ball_query(
    xyz: Tensor,
    centres: Tensor,
    counts: Tensor | None,
    centre_counts: Tensor | None,
    min_radius: float,
    max_radius: float,
    sample_num: int,
) -> Tensor:
    dtype, rows, ranges = torch.promote_types(xyz.dtype, centres.dtype), centres.numel() // 3, None
    if counts is not None and centre_counts is not None:
        ranges = cloud_ranges(counts, centre_counts, rows, len(xyz))
    found = centres.new_empty(*centres.shape[:-1], sample_num, dtype=torch.int32)
    tensors = found, xyz.to(dtype), centres.to(dtype), ranges
    sizes = rows, centres.shape[-2], xyz.shape[-2], sample_num
    tile = TILE_SIZES["ball_query"]
    constants = tile.rows, tile.columns, index_type(xyz.numel(), found.numel())
    _scan[blocks(rows, tile.rows)](*tensors, *sizes, min_radius, max_radius, *constants, num_warps=tile.warps)
    return found


@kernel
def _scan(
    found: tl.tensor,
    xyz: tl.tensor,
    center_xyz: tl.tensor,
    ranges: tl.tensor,
    rows: tl.int64,
    rows_per_cloud: tl.int64,
    size: tl.int32,
    k: tl.int32,
    min_radius: tl.float64,
    max_radius: tl.float64,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(INDEX) * ROWS + tl.arange(0, ROWS)
    live, columns = row < rows, tl.arange(0, COLUMNS)
    centres = load_points(center_xyz, row, live)
    if ranges is None:
        starts = tl.where(live, row // rows_per_cloud.to(INDEX) * size, 0)
        ends = tl.where(live, starts + size, 0)
    else:
        starts = tl.load(ranges + 2 * row.to(tl.int64), live, 0).to(INDEX)
        ends = tl.load(ranges + 2 * row.to(tl.int64) + 1, live, 0).to(INDEX)
    inner, outer = scalar_like(min_radius, centres[0]), scalar_like(max_radius, centres[0])
    found += row[:, None] * k
    counts, first_hits = tl.zeros((ROWS,), tl.int32), tl.full((ROWS,), NO_POINT, tl.int32)
    end = tl.max(ends)
    start = tl.min(tl.where(live, starts, end))
    while start < end:
        points = start + columns
        squares = squared_distances(centres, load_points(xyz, points, points < end))
        hits = (squares >= inner * inner) & (squares < outer * outer) | (squares == 0)
        hits = (hits & (points[None, :] >= starts[:, None]) & (points[None, :] < ends[:, None])).to(tl.int32)
        if tl.max(hits) > 0:
            indices = (points[None, :] - starts[:, None]).to(tl.int32)
            slots = counts[:, None] + tl.cumsum(hits, 1) - 1
            tl.store(found + slots, indices, (hits > 0) & (slots < k))
            first_hits = tl.minimum(first_hits, tl.min(tl.where(hits > 0, indices, NO_POINT), 1))
            counts += tl.sum(hits, 1)
            ends = tl.where(counts < k, ends, 0)
            end = tl.max(ends)
        start += COLUMNS
    for first in range(0, k, COLUMNS):
        padded = first + columns[None, :]
        no_hit = tl.where((padded == 0) & (ranges is not None), -1, 0)
        padding = tl.where(counts[:, None] > 0, first_hits[:, None], no_hit)
        tl.store(found + padded, padding, live[:, None] & (padded >= counts[:, None]) & (padded < k))
