"""RoI max pooling."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from mmops.backends.cuda._pooling.tiles import (
    Maps,
    Place,
    Pooling,
    Tile,
    beats,
    image_of,
    load_tile,
    maps_of,
    most_steps,
    own_bins,
    own_tile,
    pixel_offset,
    pooling_kernel,
    store_tile,
)
from mmops.backends.cuda._runtime.arithmetic import divided, is_finite, load_widened, scalar_like, zero_sums
from mmops.backends.cuda._runtime.launch import kernel
from mmops.backends.cuda._runtime.sums import add_to, fast_and_exact


@pooling_kernel("roi_pool")
def roi_pool(input: Tensor, rois: Tensor, output_size: Sequence[int], spatial_scale: float) -> Tensor:
    return Pooling(input, rois, output_size).gather(_pool, spatial_scale)


@fast_and_exact(roi_pool)
def roi_pool_backward(
    grad_output: Tensor,
    input: Tensor,
    rois: Tensor,
    output_size: Sequence[int],
    spatial_scale: float,
    *,
    exact: bool,
) -> Tensor:
    pooling = Pooling(input, rois, output_size, backward=True)
    return pooling.scatter(_spread_gradient, grad_output, exact, pooling.arranged(input), spatial_scale)


@kernel
def _pool(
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
    output: tl.tensor,
    PLANAR_OUTPUT: tl.constexpr,
    spatial_scale: tl.float64,
) -> None:
    maps, place = maps_of(channels, height, width, PLANAR), own_bins(count, rows, columns, BINS)
    image, window = _locate(rois + place.roi * 5, place, images, maps, spatial_scale)
    tile = own_tile(place, image, maps, CHANNELS, PLANAR)
    best, _ = _first_largest(zero_sums(tile.mask.shape, input), input, window, tile, maps)
    store_tile(output, best, place, tile, maps, PLANAR_OUTPUT)


@kernel
def _spread_gradient(
    rois: tl.tensor,
    count: tl.int32,
    rows: tl.int32,
    columns: tl.int32,
    images: tl.int32,
    channels: tl.int32,
    height: tl.int32,
    width: tl.int32,
    BINS: tl.constexpr,
    CHANNELS: tl.constexpr,
    PLANAR: tl.constexpr,
    grad_output: tl.tensor,
    floats: tl.tensor,
    integers: tl.tensor,
    scale: tl.tensor,
    input: tl.tensor,
    spatial_scale: tl.float64,
) -> None:
    maps, place = maps_of(channels, height, width, PLANAR), own_bins(count, rows, columns, BINS)
    image, window = _locate(rois + place.roi * 5, place, images, maps, spatial_scale)
    tile = own_tile(place, image, maps, CHANNELS, PLANAR)
    _, winner = _first_largest(zero_sums(tile.mask.shape, input), input, window, tile, maps)
    gradient = load_tile(grad_output, place, tile, maps, PLANAR)
    add_to((floats, integers, scale), tile.origin + winner, gradient, tile.mask & (winner >= 0))


@triton.jit
def _locate(
    box: tl.tensor, place: Place, images: tl.int32, maps: Maps, spatial_scale: tl.float64
) -> tl.tuple:
    """Return each bin's image and window: its first row, count of rows, first column and count of columns."""
    real = place.real
    index = tl.load(box, real, other=0.0)
    scale = scalar_like(spatial_scale, index)
    x, y = tl.load(box + 1, real, other=0.0) * scale, tl.load(box + 2, real, other=0.0) * scale
    width = (tl.load(box + 3, real, other=0.0) + 1) * scale - x
    height = (tl.load(box + 4, real, other=0.0) + 1) * scale - y
    image = image_of(index, images, real & is_finite(width) & is_finite(height))
    filled = (image >= 0) & (width > 0) & (height > 0)
    top, down = _span(y, divided(height, place.rows), place.row, filled, maps.height)
    left, across = _span(x, divided(width, place.columns), place.column, filled, maps.width)
    return image, (top, down, left, across)


@triton.jit
def _span(start: tl.tensor, size: tl.tensor, bin: tl.tensor, filled: tl.tensor, length: tl.int32) -> tl.tuple:
    start, size = tl.where(filled, start, 0.0), tl.where(filled, size, 0.0)
    first = tl.minimum(tl.maximum(tl.floor(bin * size + start), 0.0), length)
    end = tl.minimum(tl.maximum(tl.ceil((bin + 1) * size + start), 0.0), length)
    return first.to(tl.int32), (end - first).to(tl.int32)


@triton.jit
def _first_largest(best: tl.tensor, input: tl.tensor, window: tl.tuple, tile: Tile, maps: Maps) -> tl.tuple:
    """Return each bin's first largest pixel and its offset. An empty bin keeps `best`, from offset -1."""
    top, down, left, across = window
    rows, columns = most_steps(down, across)
    winner = tl.full(best.shape, -1, tl.int64)
    row = 0
    while row < rows:
        column = 0
        while column < columns:
            for step in tl.static_range(2):  # Twice the loads in flight.
                wanted = tile.mask & ((row < down) & (column + step < across))
                at = pixel_offset(top + row, left + column + step, maps)
                value = load_widened(input + tile.origin + at, wanted)
                better = wanted & ((row + column + step == 0) | beats(value, best))
                best, winner = tl.where(better, value, best), tl.where(better, at, winner)
            column += 2
        row += 1
    return best, winner
