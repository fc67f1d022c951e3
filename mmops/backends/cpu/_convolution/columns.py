"""The column matrix (im2col) of a deformable convolution, a block at a time.

It exists only as a block of one slice of channels by one tile of output positions, which is multiplied while
it is in cache. Sampling runs along channels, which share their bilinear weights. The products run along
positions, so that they read the weight as it is stored and suit groups of any size.

A tap is one position of the filter's window.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmops.backends.cpu._runtime.jit import step
from mmops.backends.cpu._runtime.memory import Array, flat, summed_dtype
from mmops.backends.cpu._runtime.threads import thread_count
from mmops.backends.cpu._simd import LANES, Vector, fma, load, load_first, prefetch, store
from mmops.backends.cpu._simd.channels_last import as_channels_last
from mmops.backends.cpu._simd.feature_maps import Range, is_channels_last
from mmops.backends.cpu._simd.matmul import VECTORS
from mmops.backends.cpu._simd.matrix import Matrix
from mmops.backends.cpu._simd.transpose import transpose_square

# Output positions in a tile: one block of the product, or an odd number of narrow ones, which spreads a
# block's rows over all sets of the cache.
TILE = LANES * (VECTORS if VECTORS > 1 else 7)
# The planes of `Samples.weights`. Planes 0 to 3 have the four corners' bilinear weights times the mask.
FRACTION_Y, FRACTION_X, MASK, PLANES = 4, 5, 6, 7
_ALL_CORNERS = 0b1111


class Sizes(NamedTuple):
    """A call's sizes and options."""

    images: int
    channels: int
    height: int
    width: int
    out_width: int
    positions: int  # Of the output.
    kernel_width: int
    taps: int
    stride_y: int
    stride_x: int
    padding_y: int
    padding_x: int
    dilation_y: int
    dilation_x: int
    groups: int
    deform_groups: int
    group_in: int  # Input channels of a group.
    group_out: int
    deform_group_in: int
    interleaved: int  # The input is stored as (N, C / interleaved, H, W, interleaved).


class Samples(NamedTuple):
    """Where the positions of one tile sample the input, for one deform group."""

    # (taps, TILE): the top left pixel's number times 16, plus a bit for each corner that is on the map.
    corners: Array
    # (taps, PLANES, TILE)
    weights: Array


class Slice(NamedTuple):
    """A run of input channels within one deform group."""

    deform_group: int
    part: int  # Its number within that.
    first: int
    end: int


class GroupRows(NamedTuple):
    """The rows of a slice's block of columns that belong to one group of the convolution."""

    in_block: int  # The first of them.
    in_filter: int  # The same row, counted within a filter of that group.
    total: int


@step
def slice_at(s: Sizes, number: int, length: int) -> Slice:
    """Return one of the slices of `length` channels, which are numbered through all deform groups."""
    per_group = (s.deform_group_in + length - 1) // length
    group, part = number // per_group, number % per_group
    first = group * s.deform_group_in + part * length
    return Slice(group, part, first, min(first + length, (group + 1) * s.deform_group_in))


@step
def groups_of(s: Sizes, channels: Slice) -> Range:
    return channels.first // s.group_in, (channels.end - 1) // s.group_in + 1


@step
def rows_in_group(s: Sizes, group: int, channels: Slice) -> GroupRows:
    low, high = max(channels.first, group * s.group_in), min(channels.end, (group + 1) * s.group_in)
    return GroupRows(
        (low - channels.first) * s.taps, (low - group * s.group_in) * s.taps, (high - low) * s.taps
    )


@step
def channel_at(s: Sizes, image: int, channel: int) -> int:
    """Return where a channel of an image's first pixel is stored."""
    lane = channel % s.interleaved
    return (image * s.channels + channel - lane) * s.height * s.width + lane


@step
def locate(
    samples: Samples, offset: Array, mask: Array, s: Sizes, field: int, start: int, count: int
) -> None:
    """Fill in `samples` for `count` positions from `start`. `mask` may be empty.

    `field` numbers the offset fields: one for each deform group of each image.
    """
    real, (corners, weights) = offset.dtype.type, samples
    for tap in range(s.taps):
        tap_y = tap // s.kernel_width * s.dilation_y - s.padding_y
        tap_x = tap % s.kernel_width * s.dilation_x - s.padding_x
        plane, row, column = (field * s.taps + tap) * s.positions, start // s.out_width, start % s.out_width
        for n in range(count):
            y = real(row * s.stride_y + tap_y) + offset[np.uintp(2 * plane + start + n)]
            x = real(column * s.stride_x + tap_x) + offset[np.uintp(2 * plane + s.positions + start + n)]
            scale = mask[np.uintp(plane + start + n)] if len(mask) else real(1)
            corner, down, right = 0, y - y + (x - x), real(0)  # NaN, if either is not finite.
            if (y > -1) & (y < s.height) & (x > -1) & (x < s.width):
                top, left = np.floor(y), np.floor(x)
                down, right = y - top, x - left
                rows = 0b0011 * (top >= 0) + 0b1100 * (int(top) + 1 < s.height)
                columns = 0b0101 * (left >= 0) + 0b1010 * (int(left) + 1 < s.width)
                corner = (int(top) * s.width + int(left)) * 16 + (rows & columns)
            corners[np.uintp(tap * TILE + n)] = corner
            entry = weights[tap * PLANES * TILE + n :]
            upper, lower = (real(1) - down) * scale, down * scale
            entry[0], entry[TILE] = upper * (real(1) - right), upper * right
            entry[2 * TILE], entry[3 * TILE] = lower * (real(1) - right), lower * right
            entry[FRACTION_Y * TILE], entry[FRACTION_X * TILE], entry[MASK * TILE] = down, right, scale
            column += 1
            if column == s.out_width:
                row, column = row + 1, 0


@step
def _interpolate(
    input: Array, at: int, s: Sizes, lanes: int, corner: int, weights: Array, entry: int
) -> Vector:
    """Return one sample of up to a vector of channels. Corners outside the map are never read."""
    upper = at + (corner >> 4) * s.interleaved
    lower = upper + s.width * s.interleaved
    if (corner & _ALL_CORNERS == _ALL_CORNERS) & (lanes == LANES):
        a, b = load(input, upper), load(input, upper + s.interleaved)
        c, d = load(input, lower), load(input, lower + s.interleaved)
    else:
        a = load_first(input, upper, lanes * (corner & 1))
        b = load_first(input, upper + s.interleaved, lanes * (corner >> 1 & 1))
        c = load_first(input, lower, lanes * (corner >> 2 & 1))
        d = load_first(input, lower + s.interleaved, lanes * (corner >> 3 & 1))
    total = fma(b, weights[np.uintp(entry + TILE)], a * weights[np.uintp(entry)])
    return fma(d, weights[np.uintp(entry + 3 * TILE)], fma(c, weights[np.uintp(entry + 2 * TILE)], total))


@step
def gather_columns(
    columns: Array,
    buffer: Array,
    input: Array,
    samples: Samples,
    s: Sizes,
    image: int,
    channels: Slice,
    count: int,
) -> None:
    """Fill a row of `columns` for each channel of a slice and each tap, in the weight's order.

    `buffer` takes a vector of channels for each of the `count` positions, before they are transposed.
    """
    corners, weights = samples
    for channel in range(channels.first, channels.end, LANES):
        at, lanes = channel_at(s, image, channel), min(channels.end - channel, LANES)
        next_channels = channel_at(s, image, channel + LANES)
        for tap in range(s.taps):
            for n in range(count):
                corner, entry = corners[np.uintp(tap * TILE + n)], tap * PLANES * TILE + n
                prefetch(input, next_channels + (corner >> 4) * s.interleaved)
                store(buffer, n * LANES, _interpolate(input, at, s, lanes, corner, weights, entry))
            row = ((channel - channels.first) * s.taps + tap) * TILE
            for n in range(0, count, LANES):
                transpose_square(Matrix(columns, row + n, s.taps * TILE), Matrix(buffer, n * LANES, LANES))


class Convolution:
    """A call's arguments, as the three kernels take them."""

    def __init__(
        self,
        input: Tensor,
        offset: Tensor,
        mask: Tensor | None,
        weight: Tensor,
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        groups: int,
        deform_groups: int,
    ) -> None:
        images, channels, height, width = input.shape
        per_group = channels // deform_groups
        if is_channels_last(input):
            interleaved, pixels = channels, flat(input)
        else:  # With one vector a pixel, all that a tile samples of a slice stays in the first-level cache.
            interleaved = per_group if per_group % LANES else LANES
            pixels = (
                flat(input)
                if interleaved == 1
                else as_channels_last(input.view(-1, interleaved, height, width))
            )
        self.dtype = summed_dtype(input)
        mask = torch.empty(0, dtype=self.dtype, device="cpu") if mask is None else mask.to(self.dtype)
        self.inputs = pixels, flat(offset), flat(mask)
        self.weight = flat(weight.to(self.dtype).contiguous())
        self.sizes = s = Sizes(
            images, channels, height, width, offset.shape[3], offset.shape[2:].numel(), weight.shape[3],
            weight.shape[2:].numel(), stride[0], stride[1], padding[0], padding[1], dilation[0], dilation[1],
            groups, deform_groups, channels // groups, len(weight) // groups, per_group, interleaved,
        )  # fmt: skip
        sampling_cost = 8 * max(channels, LANES * deform_groups)
        self.threads = thread_count(images * s.positions * (weight.numel() + s.taps * sampling_cost))

    def slices(self, length: int) -> tuple[int, int]:
        """Return the length, in whole vectors, and the number of slices of about `length` channels."""
        length = -(-min(length, self.sizes.deform_group_in) // LANES) * LANES
        return length, self.sizes.deform_groups * -(-self.sizes.deform_group_in // length)
