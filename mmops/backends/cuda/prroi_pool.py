"""Precise RoI pooling.

The bilinear surface is a sum of tents, one on each pixel. So a bin's weight for a pixel is the mean of that
tent along y times its mean along x.
"""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from mmops.backends.cuda._pooling.align import over_channels
from mmops.backends.cuda._pooling.templates import Steps
from mmops.backends.cuda._pooling.tiles import (
    Maps,
    Place,
    Pooling,
    Tile,
    image_of,
    load_tile,
    maps_of,
    most_steps,
    own_bins,
    own_tile,
    pixel_offset,
    pooling_kernel,
)
from mmops.backends.cuda._runtime.arithmetic import divided, is_finite, load_widened, scalar_like, zero_sums
from mmops.backends.cuda._runtime.launch import blocks, kernel, summed_dtype
from mmops.backends.cuda._runtime.sums import add_to, fast_and_exact


@pooling_kernel("prroi_pool")
def prroi_pool(features: Tensor, rois: Tensor, output_size: Sequence[int], scale: float) -> Tensor:
    return _STEPS.forward(Pooling(features, rois, output_size), scale)


@fast_and_exact(prroi_pool)
def prroi_pool_backward(
    grad_output: Tensor,
    features: Tensor,
    rois: Tensor,
    output_size: Sequence[int],
    scale: float,
    *,
    needs_grad: Sequence[bool],
    exact: bool,
) -> tuple[Tensor | None, Tensor | None]:
    pooling = Pooling(features, rois, output_size, backward=True)
    grad_output = pooling.arranged(grad_output)
    return (
        _STEPS.backward(grad_output, pooling, exact, scale) if needs_grad[0] else None,
        _roi_gradient(grad_output, pooling, scale) if needs_grad[1] else None,
    )


def _roi_gradient(grad_output: Tensor, pooling: Pooling, scale: float) -> Tensor:
    """Each bin and block of channels writes its own part, so the sum has a fixed order."""
    tile, maps, rois = pooling.gathering_tile(), pooling.arranged(pooling.input), pooling.rois
    shape = blocks(maps.shape[1], tile.columns), len(rois), pooling.rows * pooling.columns, 5
    parts = rois.new_empty(shape, dtype=summed_dtype(maps))
    pooling.launch(_corner_gradients, tile, maps, grad_output, parts, scale)
    return parts.sum((0, 2)).to(rois.dtype)


class _Span(NamedTuple):
    """Each bin along one axis, and the run of pixels that it reads."""

    start: tl.tensor
    size: tl.tensor
    first: tl.tensor
    pixels: tl.tensor


@triton.jit
def _side(corner: tl.tensor, real: tl.tensor, scale: tl.tensor) -> tl.tuple:
    low, high = tl.load(corner, real, other=0.0), tl.load(corner + 2, real, other=0.0)
    return low * scale, (high - low) * scale


@triton.jit
def _span(start: tl.tensor, size: tl.tensor, bin: tl.tensor, filled: tl.tensor, length: tl.int32) -> _Span:
    start, size = tl.where(filled, start + bin * size, -4.0), tl.where(filled, size, 1.0)
    first = tl.minimum(tl.maximum(tl.floor(start), 0.0), length).to(tl.int32)
    end = tl.minimum(tl.maximum(tl.floor(start + size) + 2, 0.0), length).to(tl.int32)
    return _Span(start, size, first, end - first)


@triton.jit
def _locate(rois: tl.tensor, place: Place, images: tl.int32, maps: Maps, options: tl.tuple) -> tl.tuple:
    box = rois + place.roi * 5
    index = tl.load(box, place.real, other=0.0)
    scale = scalar_like(options[0], index)
    left, width = _side(box + 1, place.real, scale)
    top, height = _side(box + 2, place.real, scale)
    image = image_of(index, images, place.real & is_finite(left + width) & is_finite(top + height))
    width, height = divided(width, place.columns), divided(height, place.rows)
    filled = (image >= 0) & (width > 0) & (height > 0)
    down = _span(top, height, place.row, filled, maps.height)
    return image, (down, _span(left, width, place.column, filled, maps.width))


@triton.jit
def _overlap(start: tl.tensor, size: tl.tensor) -> tl.tuple:
    """Return the length of a bin that lies from 0 to 1, and the middle of that part."""
    length = tl.maximum(tl.minimum(tl.minimum(size, 1.0), tl.minimum(1 - start, start + size)), 0.0)
    return length, tl.minimum(tl.maximum(start, 0.0), 1.0) + length * 0.5


@triton.jit
def _tent_mean(span: _Span, number: tl.int32) -> tl.tensor:
    pixel = span.first + number
    before, rise = _overlap(span.start - (pixel - 1), span.size)
    after, fall = _overlap(span.start - pixel, span.size)
    return tl.where(number < span.pixels, (before * rise + after * (1 - fall)) / span.size, 0.0)


@triton.jit
def _edge_slopes(span: _Span, number: tl.int32, mean: tl.tensor) -> tl.tuple:
    """Return the derivatives of a tent's mean by the start and by the end of the bin."""
    pixel = span.first + number
    low, high = span.start - pixel, span.start + span.size - pixel
    by_start = (mean - tl.maximum(1 - tl.abs(low), 0.0)) / span.size
    by_end = (tl.maximum(1 - tl.abs(high), 0.0) - mean) / span.size
    # Those differences would be lost in a tiny bin.
    cell = tl.floor(low)
    within, slope = cell == tl.floor(high), tl.where(cell == -1, 0.5, tl.where(cell == 0, -0.5, 0.0))
    return tl.where(within, slope, by_start), tl.where(within, slope, by_end)


@triton.jit
def _pixel(spans: tl.tuple, row: tl.int32, column: tl.int32, tile: Tile, maps: Maps) -> tl.tuple:
    """Return the offsets of each bin's pixel, and the mask of those that the bins have."""
    down, across = spans
    at = tile.origin + pixel_offset(down.first + row, across.first + column, maps)
    return at, tile.mask & ((row < down.pixels) & (column < across.pixels))


@triton.jit
def _each_pixel(
    values: tl.tensor, memory: tl.tuple, spans: tl.tuple, tile: Tile, maps: Maps, SPREAD: tl.constexpr
) -> tl.tensor:
    """Add the bins' pixels to `values` from `(input,)`, or spread `values` into the three sums."""
    rows, columns = most_steps(spans[0].pixels, spans[1].pixels)
    row = 0
    while row < rows:
        row_weight = _tent_mean(spans[0], row)
        column = 0
        while column < columns:
            weight = (row_weight * _tent_mean(spans[1], column)).to(values.dtype)
            at, mask = _pixel(spans, row, column, tile, maps)
            if SPREAD:
                add_to(memory, at, values * weight, mask)
            else:
                values = tl.fma(load_widened(memory[0] + at, mask), weight, values)
            column += 1
        row += 1
    return values


@triton.jit
def _pool(zeros: tl.tensor, input: tl.tensor, spans: tl.tuple, tile: Tile, maps: Maps) -> tl.tensor:
    return _each_pixel(zeros, (input,), spans, tile, maps, False)


@triton.jit
def _spread(
    sums: tl.tuple, gradient: tl.tensor, input: None, spans: tl.tuple, tile: Tile, maps: Maps
) -> None:
    _each_pixel(gradient, sums, spans, tile, maps, True)


_STEPS = Steps(_locate, _pool, _spread)


@kernel
def _corner_gradients(
    rois: tl.tensor,
    count: tl.int32,
    rows: tl.int32,
    columns: tl.int32,
    images: tl.int32,
    channels: tl.tensor,
    height: tl.int32,
    width: tl.int32,
    BINS: tl.constexpr,
    CHANNELS: tl.constexpr,
    PLANAR: tl.constexpr,
    input: tl.tensor,
    grad_output: tl.tensor,
    parts: tl.tensor,
    spatial_scale: tl.float64,
) -> None:
    maps, place = maps_of(channels, height, width, PLANAR), own_bins(count, rows, columns, BINS)
    image, spans = _locate(rois, place, images, maps, (spatial_scale,))
    tile = own_tile(place, image, maps, CHANNELS, PLANAR)
    by_top = zero_sums(tile.mask.shape, input)
    by_bottom, by_left, by_right = by_top, by_top, by_top
    most_rows, most_columns = most_steps(spans[0].pixels, spans[1].pixels)
    row = 0
    while row < most_rows:
        row_weight = _tent_mean(spans[0], row)
        top, bottom = _edge_slopes(spans[0], row, row_weight)
        column = 0
        while column < most_columns:
            column_weight = _tent_mean(spans[1], column)
            left, right = _edge_slopes(spans[1], column, column_weight)
            at, mask = _pixel(spans, row, column, tile, maps)
            value = load_widened(input + at, mask)
            by_top = tl.fma(value, (top * column_weight).to(value.dtype), by_top)
            by_bottom = tl.fma(value, (bottom * column_weight).to(value.dtype), by_bottom)
            by_left = tl.fma(value, (left * row_weight).to(value.dtype), by_left)
            by_right = tl.fma(value, (right * row_weight).to(value.dtype), by_right)
            column += 1
        row += 1
    gradient = load_tile(grad_output, place, tile, maps, PLANAR) * scalar_like(spatial_scale, by_top)
    part = parts + (place.channel_block.to(tl.int64) * count + place.number) * 5
    tl.store(part, 0.0, place.real)
    _store_corners(part + 1, gradient * by_left, gradient * by_right, place.column, columns, place.real)
    _store_corners(part + 2, gradient * by_top, gradient * by_bottom, place.row, rows, place.real)


@triton.jit
def _store_corners(
    part: tl.tensor, by_start: tl.tensor, by_end: tl.tensor, bin: tl.tensor, bins: tl.int32, real: tl.tensor
) -> None:
    """Pass the gradients of each bin's two edges on to the two ends of its RoI."""
    start, end = over_channels(by_start), over_channels(by_end)
    tl.store(part, (start * (bins - bin) + end * (bins - bin - 1)) / bins, real)
    tl.store(part + 2, (start * bin + end * (bin + 1)) / bins, real)
