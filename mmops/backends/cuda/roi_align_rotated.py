"""RoIAlign of rotated boxes: the bins of `roi_align`, laid out about the box's centre and then turned."""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from mmops.backends.cuda import _bins
from mmops.backends.cuda._bins import BINS, CHANNELS, Tile, first_pixel, load_tile, own_tile, store_tile
from mmops.backends.cuda._launch import kernel
from mmops.backends.cuda._layout import channels_last
from mmops.backends.cuda._math import divided, is_finite, scalar_like, zero_sums
from mmops.backends.cuda._sampling import (
    Axis,
    add_sample,
    averaged,
    corner_values,
    most_samples,
    position,
    sampled_axis,
    spread,
    tap_weights,
    taps_at,
)
from mmops.backends.cuda._sums import fast_and_exact


@_bins.pooling_kernel("roi_align_rotated")
def roi_align_rotated(
    input: Tensor, rois: Tensor, output_size: Sequence[int], spatial_scale: float, *options: int
) -> Tensor:
    output = _bins.empty_pooled(input, rois, output_size)
    _pool[_bins.programs(output)](
        channels_last(input), output, *_bins.sizes(input, output), rois, spatial_scale, *map(int, options)
    )
    return output


@fast_and_exact(roi_align_rotated)
def roi_align_rotated_backward(
    grad_output: Tensor,
    input: Tensor,
    rois: Tensor,
    output_size: Sequence[int],
    spatial_scale: float,
    *options: int,
    exact: bool,
) -> Tensor:
    sums = _bins.gradient_sums(input, grad_output, exact)
    _spread_gradient[_bins.programs(grad_output)](
        *sums.tensors, grad_output, *_bins.sizes(input, grad_output), rois, spatial_scale, *map(int, options)
    )
    return _bins.as_gradient_of(input, sums)


class _Bins(NamedTuple):
    """`down` and `across` run along the box's own sides, from its centre."""

    valid: tl.tensor
    origin: tl.tensor
    down: Axis
    across: Axis
    centre_y: tl.tensor
    centre_x: tl.tensor
    cos: tl.tensor
    sin: tl.tensor


@triton.jit
def _locate(
    tile: Tile, sizes: tl.tuple, rois: tl.tensor, spatial_scale: tl.float64, options: tl.tuple
) -> _Bins:
    images, channels, height, width, rows, columns = sizes
    sampling_ratio, aligned, clockwise = options
    roi = rois + tile.roi * 6
    image, angle = tl.load(roi, tile.real, other=0.0), tl.load(roi + 5, tile.real, other=0.0)
    scale = scalar_like(spatial_scale, angle)
    x, y = tl.load(roi + 1, tile.real, other=0.0) * scale, tl.load(roi + 2, tile.real, other=0.0) * scale
    w, h = tl.load(roi + 3, tile.real, other=0.0) * scale, tl.load(roi + 4, tile.real, other=0.0) * scale
    finite = is_finite(x) & is_finite(y) & is_finite(w) & is_finite(h) & is_finite(angle)
    valid, origin = first_pixel(image, finite, tile, images, channels, height * width)

    x, y = tl.where(valid, x, 0.0) - 0.5 * aligned, tl.where(valid, y, 0.0) - 0.5 * aligned
    w, h = tl.where(aligned != 0, w, tl.maximum(w, 1.0)), tl.where(aligned != 0, h, tl.maximum(h, 1.0))
    angle = tl.where(valid, tl.where(clockwise != 0, -angle, angle), 0.0)
    cos, sin = tl.cos(angle), tl.sin(angle)
    # From the box's centre to the map's, and half of the area that samples are taken from.
    extents = 0.5 * (width - 1) - x, 0.5 * (height - 1) - y, 0.5 * (width + 1), 0.5 * (height + 1)
    down = _side(h, tile.row, rows, valid, sampling_ratio, sin, cos, extents)
    across = _side(w, tile.column, columns, valid, sampling_ratio, cos, -sin, extents)
    return _Bins(valid, origin, down, across, y, x, cos, sin)


@triton.jit
def _side(
    extent: tl.tensor,
    bin: tl.tensor,
    bins: tl.int32,
    valid: tl.tensor,
    sampling_ratio: tl.int32,
    along_x: tl.tensor,
    along_y: tl.tensor,
    extents: tl.tuple,
) -> Axis:
    """Divide a side of each box. Along it, the map lies within `reach` of `middle`."""
    middle = extents[0] * along_x + extents[1] * along_y
    reach = extents[2] * tl.abs(along_x) + extents[3] * tl.abs(along_y)
    size = divided(extent, bins)
    start = -0.5 * extent + bin * size
    return sampled_axis(start, size, valid, sampling_ratio, middle - reach, middle + reach, 4 * reach + 10)


@triton.jit
def _turned_taps(bins: _Bins, row: tl.int32, column: tl.int32, height: tl.int32, width: tl.int32) -> tl.tuple:
    v, u = position(bins.down, row), position(bins.across, column)
    wanted = (row < bins.down.count) & (column < bins.across.count)
    y, x = v * bins.cos - u * bins.sin + bins.centre_y, v * bins.sin + u * bins.cos + bins.centre_x
    return taps_at(y, wanted, height), taps_at(x, wanted, width)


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
    spatial_scale: tl.float64,
    sampling_ratio: tl.int32,
    aligned: tl.int32,
    clockwise: tl.int32,
) -> None:
    tile = own_tile(channels, count, rows, columns)
    sizes = images, channels, height, width, rows, columns
    bins = _locate(tile, sizes, rois, spatial_scale, (sampling_ratio, aligned, clockwise))
    down, across = most_samples(bins.down, bins.across)
    origin = input + bins.origin
    total = zero_sums((BINS, CHANNELS), input)
    row = 0
    while row < down:
        column = 0
        while column < across:
            y, x = _turned_taps(bins, row, column, height, width)
            total = add_sample(total, corner_values(origin, y, x, tile.mask, width, channels), y, x)
            column += 1
        row += 1
    store_tile(
        output, averaged(total, bins.down, bins.across), bins.valid, tile, channels, rows, columns, NHWC
    )


@kernel
def _spread_gradient(
    floats: tl.tensor,
    integers: tl.tensor,
    scale: tl.tensor,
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
    spatial_scale: tl.float64,
    sampling_ratio: tl.int32,
    aligned: tl.int32,
    clockwise: tl.int32,
) -> None:
    tile = own_tile(channels, count, rows, columns)
    sizes = images, channels, height, width, rows, columns
    bins = _locate(tile, sizes, rois, spatial_scale, (sampling_ratio, aligned, clockwise))
    down, across = most_samples(bins.down, bins.across)
    gradient = load_tile(grad_output, bins.valid, tile, channels, rows, columns, NHWC)
    gradient = averaged(gradient, bins.down, bins.across)
    row = 0
    while row < down:
        column = 0
        while column < across:
            y, x = _turned_taps(bins, row, column, height, width)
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
            column += 1
        row += 1
