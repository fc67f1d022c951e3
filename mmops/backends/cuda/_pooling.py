"""Pooling upright bins from bilinear samples, for RoIAlign and its deformable form."""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from mmops.backends.cuda import _bins
from mmops.backends.cuda._bins import BINS, CHANNELS, Tile, first_pixel, load_tile, own_tile, store_tile
from mmops.backends.cuda._launch import blocks, kernel, summed_dtype
from mmops.backends.cuda._layout import channels_last
from mmops.backends.cuda._math import divided, is_finite, scalar_like, zero_sums
from mmops.backends.cuda._sampling import (
    Axis,
    Taps,
    add_sample,
    averaged,
    corner_values,
    most_samples,
    position,
    sampled_axis,
    spread,
    tap_weights,
    taps_at,
    taps_of,
)


class Regions(NamedTuple):
    """What places the bins, in the order in which the kernels take it."""

    rois: Tensor
    offset: Tensor | None
    spatial_scale: float
    sampling_ratio: int
    aligned: int = 1
    gamma: float = 0.0


def pool(input: Tensor, regions: Regions, output_size: Sequence[int], take_max: bool = False) -> Tensor:
    output = _bins.empty_pooled(input, regions.rois, output_size)
    _pool[_bins.programs(output)](
        channels_last(input), output, *_bins.sizes(input, output), *regions, take_max
    )
    return output


def input_gradient(
    grad_output: Tensor, input: Tensor, regions: Regions, exact: bool, take_max: bool = False
) -> Tensor:
    sums = _bins.gradient_sums(input, grad_output, exact)
    maps = channels_last(input) if take_max else None
    _spread_gradient[_bins.programs(grad_output)](
        *sums.tensors,
        maps,
        grad_output,
        *_bins.sizes(input, grad_output),
        *regions,
        num_warps=8 if take_max else 4,
    )
    return _bins.as_gradient_of(input, sums)


def offset_gradient(grad_output: Tensor, input: Tensor, regions: Regions) -> Tensor:
    """Each block of channels writes its own part, so the sum has a fixed order."""
    assert regions.offset is not None
    shape = (blocks(input.shape[1], CHANNELS.value), *regions.offset.shape)
    parts = input.new_empty(shape, dtype=summed_dtype(input))
    _offset_gradient[_bins.programs(grad_output)](
        parts, channels_last(input), grad_output, *_bins.sizes(input, grad_output), *regions
    )
    return parts.sum(0, dtype=regions.offset.dtype)


class Bins(NamedTuple):
    """`origin` is as `first_pixel` gives it. A unit of offset moves a bin by `pull_y` or `pull_x`."""

    valid: tl.tensor
    origin: tl.tensor
    y: Axis
    x: Axis
    pull_y: tl.tensor
    pull_x: tl.tensor


@triton.jit
def _offset_at(tile: Tile, plane: tl.constexpr, rows: tl.int32, columns: tl.int32) -> tl.tensor:
    return ((tile.roi * 2 + plane) * rows + tile.row) * columns + tile.column


@triton.jit
def _locate(
    tile: Tile,
    sizes: tl.tuple,
    rois: tl.tensor,
    offset: tl.tensor,
    spatial_scale: tl.float64,
    sampling_ratio: tl.int32,
    aligned: tl.int32,
    gamma: tl.float64,
) -> Bins:
    images, channels, height, width, rows, columns = sizes
    image = tl.load(rois + tile.roi * 5, tile.real, other=0.0)
    regions = rois, scalar_like(spatial_scale, image), aligned, scalar_like(gamma, image)
    top, bin_height, pull_y, finite_y = _side(tile, 1, rows, columns, regions, offset)
    left, bin_width, pull_x, finite_x = _side(tile, 0, rows, columns, regions, offset)
    valid, origin = first_pixel(image, finite_y & finite_x, tile, images, channels, height * width)
    y = sampled_axis(top, bin_height, valid, sampling_ratio, -1.0, height, 2.0 * height + 10)
    x = sampled_axis(left, bin_width, valid, sampling_ratio, -1.0, width, 2.0 * width + 10)
    return Bins(valid, origin, y, x, pull_y, pull_x)


@triton.jit
def _side(
    tile: Tile, plane: tl.constexpr, rows: tl.int32, columns: tl.int32, regions: tl.tuple, offset: tl.tensor
) -> tl.tuple:
    """Return each bin's start, size and pull along x (plane 0) or y, and whether it is finite."""
    rois, spatial_scale, aligned, gamma = regions
    start = tl.load(rois + tile.roi * 5 + 1 + plane, tile.real, other=0.0)
    end = tl.load(rois + tile.roi * 5 + 3 + plane, tile.real, other=0.0)
    start, end = start * spatial_scale - 0.5 * aligned, end * spatial_scale - 0.5 * aligned
    extent = tl.where(aligned != 0, end - start, tl.maximum(end - start, 1.0))
    size = divided(extent, rows if plane else columns)
    pull = tl.where(is_finite(gamma * extent), gamma * extent, 0.0)
    if offset is not None:
        moved = tl.load(offset + _offset_at(tile, plane, rows, columns), tile.real, other=0.0)
        start += pull * moved.to(start.dtype)
    start += (tile.row if plane else tile.column) * size
    return start, size, pull, is_finite(start) & is_finite(end)


@triton.jit
def _mean(origin: tl.tensor, bins: Bins, tile: Tile, sizes: tl.tuple) -> tl.tensor:
    _, channels, height, width, _, _ = sizes
    down, across = most_samples(bins.y, bins.x)
    total = zero_sums((BINS, CHANNELS), origin)
    row = 0
    while row < down:
        y = taps_of(bins.y, row, height)
        column = 0
        while column < across:
            x = taps_of(bins.x, column, width)
            total = add_sample(total, corner_values(origin, y, x, tile.mask, width, channels), y, x)
            column += 1
        row += 1
    return averaged(total, bins.y, bins.x)


@triton.jit
def _first_largest(origin: tl.tensor, bins: Bins, tile: Tile, sizes: tl.tuple) -> tl.tuple:
    """Return the first largest sample, or the first NaN, with its y and x. With none, 0 from off the map."""
    _, channels, height, width, _, _ = sizes
    down, across = most_samples(bins.y, bins.x)
    zeros = zero_sums((BINS, CHANNELS), origin)
    best = zeros
    best_y = tl.full((BINS, CHANNELS), -2.0, bins.y.start.dtype)
    best_x = best_y
    row = 0
    while row < down:
        at_y = position(bins.y, row)
        y = taps_at(at_y, row < bins.y.count, height)
        column = 0
        while column < across:
            at_x = position(bins.x, column)
            x = taps_at(at_x, column < bins.x.count, width)
            value = add_sample(zeros, corner_values(origin, y, x, tile.mask, width, channels), y, x)
            better = (row + column == 0) | (~(value <= best) & (best == best))
            better &= (row < bins.y.count) & (column < bins.x.count)
            best = tl.where(better, value, best)
            best_y, best_x = tl.where(better, at_y, best_y), tl.where(better, at_x, best_x)
            column += 1
        row += 1
    return best, best_y, best_x


@triton.jit
def _merged_weights(taps: Taps, following: Taps, carried: tl.tuple) -> tl.tuple:
    """Return the weights to add now, and those to carry on to a next sample that has the same pixels.

    Adaptive samples are at most a pixel apart, so this halves the atomics, which bound the speed.
    """
    low, high = tap_weights(taps)
    low, high = low + carried[0], high + carried[1]
    same = following.inside & (following.low == taps.low)
    adjacent = following.inside & (following.low == taps.high)
    now = tl.where(same, 0.0, low), tl.where(same | adjacent, 0.0, high)
    return now, (tl.where(same, low, tl.where(adjacent, high, 0.0)), tl.where(same, high, 0.0))


@triton.jit
def _spread_evenly(sums: tl.tuple, gradient: tl.tensor, bins: Bins, tile: Tile, sizes: tl.tuple) -> None:
    _, channels, height, width, _, _ = sizes
    down, across = most_samples(bins.y, bins.x)
    gradient = averaged(gradient, bins.y, bins.x)
    nothing = tl.full((BINS, 1), 0.0, bins.y.start.dtype)
    y, first_x = taps_of(bins.y, 0, height), taps_of(bins.x, 0, width)
    carried_y = nothing, nothing
    row = 0
    while row < down:
        row += 1
        next_y = taps_of(bins.y, row, height)
        y_weights, carried_y = _merged_weights(y, next_y, carried_y)
        x = first_x
        carried_x = nothing, nothing
        column = 0
        while column < across:
            column += 1
            next_x = taps_of(bins.x, column, width)
            x_weights, carried_x = _merged_weights(x, next_x, carried_x)
            spread(sums, bins.origin, gradient, y, x, y_weights, x_weights, tile.mask, width, channels)
            x = next_x
        y = next_y


@triton.jit
def _slopes(origin: tl.tensor, bins: Bins, tile: Tile, sizes: tl.tuple) -> tl.tuple:
    """Return the derivatives of a bin's sum by y and by x. A sample that is clamped has none."""
    _, channels, height, width, _, _ = sizes
    down, across = most_samples(bins.y, bins.x)
    by_y, by_x = zero_sums((BINS, CHANNELS), origin), zero_sums((BINS, CHANNELS), origin)
    row = 0
    while row < down:
        at_y = position(bins.y, row)
        y = taps_at(at_y, row < bins.y.count, height)
        column = 0
        while column < across:
            at_x = position(bins.x, column)
            x = taps_at(at_x, column < bins.x.count, width)
            top_left, top_right, low_left, low_right = corner_values(origin, y, x, tile.mask, width, channels)
            lower, right = y.fraction.to(by_y.dtype), x.fraction.to(by_y.dtype)
            by_y = tl.fma(low_left - top_left, tl.where(at_y >= 0, 1 - right, 0.0), by_y)
            by_y = tl.fma(low_right - top_right, tl.where(at_y >= 0, right, 0.0), by_y)
            by_x = tl.fma(top_right - top_left, tl.where(at_x >= 0, 1 - lower, 0.0), by_x)
            by_x = tl.fma(low_right - low_left, tl.where(at_x >= 0, lower, 0.0), by_x)
            column += 1
        row += 1
    return by_y, by_x


@kernel
def _pool(
    input: tl.tensor,
    output: tl.tensor,
    images: tl.int32,
    channels: tl.tensor,
    height: tl.int32,
    width: tl.int32,
    count: tl.int32,
    rows: tl.int32,
    columns: tl.int32,
    NHWC: tl.constexpr,
    rois: tl.tensor,
    offset: tl.tensor,
    spatial_scale: tl.float64,
    sampling_ratio: tl.int32,
    aligned: tl.int32,
    gamma: tl.float64,
    MAX: tl.constexpr,
) -> None:
    tile = own_tile(channels, count, rows, columns)
    sizes = images, channels, height, width, rows, columns
    bins = _locate(tile, sizes, rois, offset, spatial_scale, sampling_ratio, aligned, gamma)
    if MAX:
        pooled, _, _ = _first_largest(input + bins.origin, bins, tile, sizes)
    else:
        pooled = _mean(input + bins.origin, bins, tile, sizes)
    store_tile(output, pooled, bins.valid, tile, channels, rows, columns, NHWC)


@kernel
def _spread_gradient(
    floats: tl.tensor,
    integers: tl.tensor,
    scale: tl.tensor,
    input: tl.tensor,
    grad_output: tl.tensor,
    images: tl.int32,
    channels: tl.tensor,
    height: tl.int32,
    width: tl.int32,
    count: tl.int32,
    rows: tl.int32,
    columns: tl.int32,
    NHWC: tl.constexpr,
    rois: tl.tensor,
    offset: tl.tensor,
    spatial_scale: tl.float64,
    sampling_ratio: tl.int32,
    aligned: tl.int32,
    gamma: tl.float64,
) -> None:
    """With `input`, the gradient of max pooling, whose winners are found again."""
    tile = own_tile(channels, count, rows, columns)
    sizes = images, channels, height, width, rows, columns
    bins = _locate(tile, sizes, rois, offset, spatial_scale, sampling_ratio, aligned, gamma)
    gradient = load_tile(grad_output, bins.valid, tile, channels, rows, columns, NHWC)
    if input is None:
        _spread_evenly((floats, integers, scale), gradient, bins, tile, sizes)
    else:
        _, at_y, at_x = _first_largest(input + bins.origin, bins, tile, sizes)
        y, x = taps_at(at_y, tile.mask, height), taps_at(at_x, tile.mask, width)
        y_weights, x_weights = tap_weights(y), tap_weights(x)
        spread(
            (floats, integers, scale),
            bins.origin,
            gradient,
            y,
            x,
            y_weights,
            x_weights,
            tile.mask,
            width,
            channels,
        )


@kernel
def _offset_gradient(
    parts: tl.tensor,
    input: tl.tensor,
    grad_output: tl.tensor,
    images: tl.int32,
    channels: tl.tensor,
    height: tl.int32,
    width: tl.int32,
    count: tl.int32,
    rows: tl.int32,
    columns: tl.int32,
    NHWC: tl.constexpr,
    rois: tl.tensor,
    offset: tl.tensor,
    spatial_scale: tl.float64,
    sampling_ratio: tl.int32,
    aligned: tl.int32,
    gamma: tl.float64,
) -> None:
    tile = own_tile(channels, count, rows, columns)
    sizes = images, channels, height, width, rows, columns
    bins = _locate(tile, sizes, rois, offset, spatial_scale, sampling_ratio, aligned, gamma)
    by_y, by_x = _slopes(input + bins.origin, bins, tile, sizes)
    gradient = averaged(
        load_tile(grad_output, bins.valid, tile, channels, rows, columns, NHWC), bins.y, bins.x
    )
    parts += (tl.program_id(0) // tl.cdiv(count, BINS)).to(tl.int64) * count * 2
    along_x = tl.sum(gradient * by_x, 1, keep_dims=True) * bins.pull_x
    along_y = tl.sum(gradient * by_y, 1, keep_dims=True) * bins.pull_y
    tl.store(parts + _offset_at(tile, 0, rows, columns), along_x, tile.real)
    tl.store(parts + _offset_at(tile, 1, rows, columns), along_y, tile.real)
