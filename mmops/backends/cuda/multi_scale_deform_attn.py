"""Deformable attention. A program takes one head of a few neighbouring queries, with threads along channels.

Neighbours look at nearly the same pixels, so they share cache lines. The levels are read and checked on
the device, so that nothing waits for the host.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from mmops.backends.cuda import backend
from mmops.backends.cuda._runtime.arithmetic import is_finite, load_widened, zero_sums
from mmops.backends.cuda._runtime.launch import FLOATS, block_for, blocks, index_type, kernel
from mmops.backends.cuda._runtime.sums import Sums, add_to, fast_and_exact, largest
from mmops.backends.cuda._runtime.tile_sizes import TILE_SIZES, TileSize


@backend.kernel("multi_scale_deform_attn", dtypes=FLOATS)
def multi_scale_deform_attn(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> Tensor:
    images, _, heads, channels = value.shape
    output = value.new_empty((images, weights.shape[1], heads * channels))
    tile = TILE_SIZES["deform_attn"]
    programs, _, sizes = _tiling(value, weights, tile)
    _attend[programs](output, value, shapes, starts, locations, weights, *sizes, num_warps=tile.warps)
    return output


@fast_and_exact(multi_scale_deform_attn)
def multi_scale_deform_attn_backward(
    grad_output: Tensor,
    value: Tensor,
    shapes: Tensor,
    starts: Tensor,
    locations: Tensor,
    weights: Tensor,
    *,
    needs_grad: tuple[bool, ...],
    exact: bool,
) -> list[Tensor | None]:
    tile = TILE_SIZES["deform_attn_backward"]
    if exact:  # Exact sums are added one by one, and take many registers.
        tile = tile._replace(rows=blocks(tile.rows, 4))
    programs, slices, sizes = _tiling(value, weights, tile)
    sums = None
    if needs_grad[0]:
        terms = weights.numel() // (len(value) * value.shape[2])
        sums = Sums(value.shape, value, largest(grad_output) * largest(weights) * terms if exact else None)
    # Each slice of the channels writes its own share of these two.
    shares = [
        each.new_empty((slices, *each.shape) if slices > 1 else each.shape) for each in (locations, weights)
    ]
    targets = sums.tensors if sums else (None, None, None)
    _gradients[programs](
        grad_output,
        *targets,
        *shares,
        value,
        shapes,
        starts,
        locations,
        weights,
        *sizes,
        num_warps=tile.warps,
    )
    grad_value = sums.total().to(value.dtype) if sums else None
    return [grad_value, *[each.sum(0) if slices > 1 else each for each in shares]]


def _tiling(value: Tensor, weights: Tensor, tile: TileSize) -> tuple[int, int, tuple[Any, ...]]:
    """Return the number of programs, that of slices of the channels, and the kernels' last arguments."""
    images, length, heads, channels = value.shape
    _, queries, _, levels, points = weights.shape
    width = block_for(channels, tile.columns, smallest=16)
    slices, height = blocks(channels, width), blocks(tile.rows * tile.columns, width)
    offsets = index_type(length * heads * channels)
    sizes = (images, length, queries, heads, channels, levels, points, height, width, offsets)
    return images * blocks(queries, height) * heads * slices, slices, sizes


class _Tile(NamedTuple):
    """`row` counts images, queries and heads; `origin` is where the head starts in the image's values.

    What is known of a query has one axis. As a column, it would be loaded again for each channel of a thread.
    """

    row: tl.tensor
    real: tl.tensor
    slice: tl.tensor
    channel: tl.tensor
    mask: tl.tensor
    origin: tl.tensor


@triton.jit
def _own_tile(
    length: tl.int64,
    queries: tl.int32,
    heads: tl.int32,
    channels: tl.tensor,
    QUERIES: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> _Tile:
    slices, groups, program = tl.cdiv(channels, CHANNELS), tl.cdiv(queries, QUERIES), tl.program_id(0)
    slice, head, group = program % slices, program // slices % heads, program // slices // heads
    image = (group // groups).to(tl.int64)
    query = group % groups * QUERIES + tl.arange(0, QUERIES)
    channel = slice * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    real, origin = query < queries, (image * length * heads + head) * channels
    return _Tile(
        (image * queries + query) * heads + head,
        real,
        slice,
        channel,
        real[:, None] & (channel < channels),
        origin,
    )


@triton.jit
def _levels_fit(shapes: tl.tensor, starts: tl.tensor, levels: tl.int32, length: tl.int64) -> tl.tensor:
    total, fits, level = tl.full((), 0, tl.int64), tl.full((), 1, tl.int1), 0
    while level < levels:
        height, width, start = (
            tl.load(shapes + 2 * level),
            tl.load(shapes + 2 * level + 1),
            tl.load(starts + level),
        )
        fits &= ((height | width) >> 31 == 0) & (start >= 0) & (start <= length - height * width)
        total += height * width
        level += 1
    return fits & (total == length)


@triton.jit
def _read_level(
    shapes: tl.tensor, starts: tl.tensor, level: tl.int32, fits: tl.tensor, OFFSETS: tl.constexpr
) -> tl.tuple:
    """Return a level's height, width and start. Where the levels do not fit, each is empty."""
    height, width = tl.load(shapes + 2 * level, fits, other=0), tl.load(shapes + 2 * level + 1, fits, other=0)
    return height.to(tl.int32), width.to(tl.int32), tl.load(starts + level, fits, other=0).to(OFFSETS)


class _Sample(NamedTuple):
    """The offsets and masks of the four corners, row by row, and how far across and down between them."""

    offsets: tl.tuple
    masks: tl.tuple
    across: tl.tensor
    down: tl.tensor
    near: tl.tensor
    finite: tl.tensor


@triton.jit
def _locate(location: tl.tensor, level: tl.tuple, tile: _Tile, stride: tl.tensor) -> _Sample:
    height, width, start = level
    u, v = tl.load(location, tile.real, other=0.0), tl.load(location + 1, tile.real, other=0.0)
    x, y = u * width.to(u.dtype) - 0.5, v * height.to(v.dtype) - 0.5
    near = (x >= -1) & (x < width.to(x.dtype)) & (y >= -1) & (y < height.to(y.dtype))
    x, y = tl.where(near, x, 0.0), tl.where(near, y, 0.0)
    left, top = tl.floor(x), tl.floor(y)
    column, row = left.to(start.dtype), top.to(start.dtype)
    upper = ((start + row * width + column) * stride)[:, None] + tile.channel
    lower = upper + width.to(start.dtype) * stride
    above, below = tile.mask & (near & (row >= 0))[:, None], tile.mask & (near & (row + 1 < height))[:, None]
    before, after = (column >= 0)[:, None], (column + 1 < width)[:, None]
    return _Sample(
        (upper, upper + stride, lower, lower + stride),
        (above & before, above & after, below & before, below & after),
        (x - left)[:, None],
        (y - top)[:, None],
        near,
        is_finite(u) & is_finite(v),
    )


@triton.jit
def _shares(sample: _Sample, weight: tl.tensor, like: tl.tensor) -> tl.tuple:
    across, down, weight = (
        sample.across.to(like.dtype),
        sample.down.to(like.dtype),
        weight.to(like.dtype)[:, None],
    )
    upper, lower = weight * (1 - down), weight * down
    return upper * (1 - across), upper * across, lower * (1 - across), lower * across


@kernel
def _attend(
    output: tl.tensor,
    value: tl.tensor,
    shapes: tl.tensor,
    starts: tl.tensor,
    locations: tl.tensor,
    weights: tl.tensor,
    images: tl.int32,
    length: tl.int64,
    queries: tl.int32,
    heads: tl.int32,
    channels: tl.tensor,
    levels: tl.int32,
    POINTS: tl.constexpr,
    QUERIES: tl.constexpr,
    CHANNELS: tl.constexpr,
    OFFSETS: tl.constexpr,
) -> None:
    tile = _own_tile(length, queries, heads, channels, QUERIES, CHANNELS)
    fits = _levels_fit(shapes, starts, levels, length)
    total = zero_sums((QUERIES, CHANNELS), value)
    level = 0
    while level < levels:
        extent = _read_level(shapes, starts, level, fits, OFFSETS)
        for point in range(POINTS):
            at = (tile.row * levels + level) * POINTS + point
            sample = _locate(locations + 2 * at, extent, tile, heads * channels)
            weight = tl.where(sample.finite, tl.load(weights + at, tile.real, other=0.0), float("nan"))
            shares = _shares(sample, weight, total)
            for corner in tl.static_range(4):
                pixel = load_widened(value + tile.origin + sample.offsets[corner], sample.masks[corner])
                total = tl.fma(pixel, shares[corner], total)
        level += 1
    tl.store(
        output + tile.row[:, None] * channels + tile.channel, tl.where(fits, total, float("nan")), tile.mask
    )


@kernel
def _gradients(
    grad_output: tl.tensor,
    floats: tl.tensor,
    integers: tl.tensor,
    scale: tl.tensor,
    grad_locations: tl.tensor,
    grad_weights: tl.tensor,
    value: tl.tensor,
    shapes: tl.tensor,
    starts: tl.tensor,
    locations: tl.tensor,
    weights: tl.tensor,
    images: tl.int32,
    length: tl.int64,
    queries: tl.int32,
    heads: tl.int32,
    channels: tl.tensor,
    levels: tl.int32,
    POINTS: tl.constexpr,
    QUERIES: tl.constexpr,
    CHANNELS: tl.constexpr,
    OFFSETS: tl.constexpr,
) -> None:
    tile = _own_tile(length, queries, heads, channels, QUERIES, CHANNELS)
    fits = _levels_fit(shapes, starts, levels, length)
    upstream = load_widened(grad_output + tile.row[:, None] * channels + tile.channel, tile.mask)
    own_share = tile.slice.to(tl.int64) * images * queries * heads * levels * POINTS
    points = tl.arange(0, triton.next_power_of_2(POINTS))[None, :]
    level = 0
    while level < levels:
        extent = _read_level(shapes, starts, level, fits, OFFSETS)
        first = (tile.row * levels + level) * POINTS
        # A level's points are stored together: each store costs the program's threads a rendezvous.
        by_weight = zero_sums((QUERIES, points.shape[1]), value)
        by_x, by_y = by_weight, by_weight
        for point in range(POINTS):
            sample = _locate(locations + 2 * (first + point), extent, tile, heads * channels)
            weight = tl.load(weights + first + point, tile.real, other=0.0).to(upstream.dtype)
            sampled, along_x, along_y = _slopes(value + tile.origin, sample, upstream)
            by_weight = tl.where(points == point, sampled[:, None], by_weight)
            by_x = tl.where(points == point, tl.where(sample.near, along_x * weight, 0.0)[:, None], by_x)
            by_y = tl.where(points == point, tl.where(sample.near, along_y * weight, 0.0)[:, None], by_y)
            if floats is not None:
                shares = _shares(sample, weight, upstream)
                for corner in tl.static_range(4):
                    pixel = tile.origin + sample.offsets[corner]
                    add_to((floats, integers, scale), pixel, upstream * shares[corner], sample.masks[corner])
        at, stored = own_share + first[:, None] + points, tile.real[:, None] & (points < POINTS)
        tl.store(grad_weights + at, by_weight, stored)
        tl.store(grad_locations + 2 * at, by_x * extent[1], stored)
        tl.store(grad_locations + 2 * at + 1, by_y * extent[0], stored)
        level += 1


@triton.jit
def _slopes(head: tl.tensor, sample: _Sample, upstream: tl.tensor) -> tl.tuple:
    """Return the dot products of `upstream` with the sample, and with its slopes along x and y."""
    a, b = (
        load_widened(head + sample.offsets[0], sample.masks[0]),
        load_widened(head + sample.offsets[1], sample.masks[1]),
    )
    c, d = (
        load_widened(head + sample.offsets[2], sample.masks[2]),
        load_widened(head + sample.offsets[3], sample.masks[3]),
    )
    across, down = sample.across.to(a.dtype), sample.down.to(a.dtype)
    above, below = tl.fma(b - a, across, a), tl.fma(d - c, across, c)
    sampled, along_x = tl.fma(below - above, down, above), tl.fma((d - c) - (b - a), down, b - a)
    return (
        tl.sum(sampled * upstream, 1),
        tl.sum(along_x * upstream, 1),
        tl.sum((below - above) * upstream, 1),
    )
