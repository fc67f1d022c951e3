"""RoI max pooling. Of a bin's `Axis` it uses `start`, the first pixel, and `count`."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from mmops.backends.cuda._pooling.bins import (
    COUNT,
    Entries,
    X,
    Y,
    bins_to_fill,
    locate,
    pooling_kernel,
    read,
    write,
    write_image,
)
from mmops.backends.cuda._pooling.tiles import (
    Maps,
    Tile,
    beats,
    gather,
    load_tile,
    most_steps,
    own_tile,
    pixel_offset,
    scatter,
    store_tile,
)
from mmops.backends.cuda._runtime.arithmetic import divided, is_finite, load_widened, scalar_like, zero_sums
from mmops.backends.cuda._runtime.launch import kernel
from mmops.backends.cuda._runtime.sums import add_to, fast_and_exact
from mmops.backends.cuda._runtime.transpose import channels_last


@pooling_kernel("roi_pool")
def roi_pool(input: Tensor, rois: Tensor, *options: Any) -> Tensor:
    return gather(_pool, input, locate(_fill, input, rois, *options))


@fast_and_exact(roi_pool)
def roi_pool_backward(grad_output: Tensor, input: Tensor, rois: Tensor, *options: Any, exact: bool) -> Tensor:
    table = locate(_fill, input, rois, *options)
    return scatter(_spread_gradient, grad_output, input, table, exact, channels_last(input))


@kernel
def _fill(
    table: tl.tensor,
    rois: tl.tensor,
    count: tl.int32,
    rows: tl.int32,
    columns: tl.int32,
    images: tl.int32,
    height: tl.int32,
    width: tl.int32,
    spatial_scale: tl.float64,
) -> None:
    entries, roi, row, column = bins_to_fill(table, count, rows, columns)
    box, real = rois + roi * 5, entries.real
    image = tl.load(box, real, other=0.0)
    scale = scalar_like(spatial_scale, image)
    left, top = tl.load(box + 1, real, other=0.0) * scale, tl.load(box + 2, real, other=0.0) * scale
    roi_width = (tl.load(box + 3, real, other=0.0) + 1) * scale - left
    roi_height = (tl.load(box + 4, real, other=0.0) + 1) * scale - top
    valid = write_image(entries, image, images, is_finite(roi_width) & is_finite(roi_height))
    filled = valid & (roi_width > 0) & (roi_height > 0)
    _write_span(entries, Y, top, divided(roi_height, rows), row, filled, height)
    _write_span(entries, X, left, divided(roi_width, columns), column, filled, width)


@triton.jit
def _write_span(
    entries: Entries,
    field: tl.constexpr,
    start: tl.tensor,
    size: tl.tensor,
    bin: tl.tensor,
    filled: tl.tensor,
    length: tl.int32,
) -> None:
    start, size = tl.where(filled, start, 0.0), tl.where(filled, size, 0.0)
    first = tl.minimum(tl.maximum(tl.floor(bin * size + start), 0.0), length)
    end = tl.minimum(tl.maximum(tl.ceil((bin + 1) * size + start), 0.0), length)
    write(entries, field, (first,))
    write(entries, field + COUNT, (end - first,))


@kernel
def _pool(
    table: tl.tensor,
    count: tl.int32,
    channels: tl.tensor,
    height: tl.int32,
    width: tl.int32,
    BINS: tl.constexpr,
    CHANNELS: tl.constexpr,
    input: tl.tensor,
    output: tl.tensor,
    per_roi: tl.int32,
    PLANAR: tl.constexpr,
) -> None:
    maps = Maps(channels, height, width)
    tile = own_tile(table, count, maps, BINS, CHANNELS)
    best, _ = _first_largest(zero_sums(tile.mask.shape, input), input, tile, maps)
    store_tile(output, best, tile, maps, per_roi, PLANAR)


@kernel
def _spread_gradient(
    table: tl.tensor,
    count: tl.int32,
    channels: tl.int32,
    height: tl.int32,
    width: tl.int32,
    BINS: tl.constexpr,
    CHANNELS: tl.constexpr,
    grad_output: tl.tensor,
    floats: tl.tensor,
    integers: tl.tensor,
    scale: tl.tensor,
    input: tl.tensor,
) -> None:
    maps = Maps(channels, height, width)
    tile = own_tile(table, count, maps, BINS, CHANNELS)
    _, winner = _first_largest(zero_sums(tile.mask.shape, input), input, tile, maps)
    gradient = load_tile(grad_output, tile, maps)
    add_to((floats, integers, scale), tile.origin + winner, gradient, tile.mask & (winner >= 0))


@triton.jit
def _first_largest(best: tl.tensor, input: tl.tensor, tile: Tile, maps: Maps) -> tl.tuple:
    """Return each bin's first largest pixel and its offset. An empty bin keeps `best`, from offset -1."""
    top, down = read(tile.entries, Y).to(tl.int32), read(tile.entries, Y + COUNT).to(tl.int32)
    left, across = read(tile.entries, X).to(tl.int32), read(tile.entries, X + COUNT).to(tl.int32)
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
