"""The column matrix of a deformable convolution, a block at a time.

It exists only as a block of a few channels by one tile of output positions, which is multiplied while it is
in cache. Sampling runs along channels, which share their bilinear weights. The products run along positions,
so that they read the weight as it is stored and suit groups of any size. A span is a run of input channels
within one deform group.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmops.backends.cpu._pooling.staging import pixel_rows
from mmops.backends.cpu._runtime.jit import step
from mmops.backends.cpu._runtime.memory import Array, flat, summed_dtype
from mmops.backends.cpu._runtime.threads import thread_count
from mmops.backends.cpu._simd.rows import is_channels_last
from mmops.backends.cpu._simd.transposing import transpose_square
from mmops.backends.cpu._simd.vectors import LANES, fma, load, load_first, store

# Output positions in a tile.
TILE = 64
# The table of a tile has these planes for each tap, after the four corners' weights times the mask.
DOWN, RIGHT, MASK, PLANES = 4, 5, 6, 7
ALL_CORNERS = 0b1111


class Sizes(NamedTuple):
    """A call's sizes, as kernels take them."""

    images: int
    channels: int
    height: int
    width: int
    out_width: int
    positions: int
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
    group_in: int
    group_out: int
    deform_group_in: int
    # The input is stored as (N, C / interleaved, H, W, interleaved).
    interleaved: int


@step
def span_at(s: Sizes, number: int, length: int) -> tuple[int, int, int, int]:
    """Return a span's deform group, its number within that, and its first and its end channel."""
    per_group = (s.deform_group_in + length - 1) // length
    group, part = number // per_group, number % per_group
    first = group * s.deform_group_in + part * length
    return group, part, first, min(first + length, (group + 1) * s.deform_group_in)


@step
def channel_at(s: Sizes, image: int, channel: int) -> int:
    """Return where a channel of an image's first pixel is stored."""
    lane = channel % s.interleaved
    return (image * s.channels + channel - lane) * s.height * s.width + lane


@step
def locate(
    cells: Array, table: Array, offset: Array, mask: Array, s: Sizes, maps: int, start: int, count: int
) -> None:
    """Find where a tile samples. `maps` is the number of its deform group, counted through all images.

    A cell is the top left pixel's number times 16, plus a bit for each corner that is on the map.
    """
    real = offset.dtype.type
    for tap in range(s.taps):
        tap_y = tap // s.kernel_width * s.dilation_y - s.padding_y
        tap_x = tap % s.kernel_width * s.dilation_x - s.padding_x
        plane, row, column = (maps * s.taps + tap) * s.positions, start // s.out_width, start % s.out_width
        for n in range(count):
            y = real(row * s.stride_y + tap_y) + offset[np.uintp(2 * plane + start + n)]
            x = real(column * s.stride_x + tap_x) + offset[np.uintp(2 * plane + s.positions + start + n)]
            scale = mask[np.uintp(plane + start + n)] if len(mask) else real(1)
            cell, down, right = 0, y - y + (x - x), real(0)  # NaN, if either is not finite.
            if (y > -1) & (y < s.height) & (x > -1) & (x < s.width):
                top, left = np.floor(y), np.floor(x)
                down, right = y - top, x - left
                rows = 0b0011 * (top >= 0) + 0b1100 * (int(top) + 1 < s.height)
                columns = 0b0101 * (left >= 0) + 0b1010 * (int(left) + 1 < s.width)
                cell = (int(top) * s.width + int(left)) * 16 + (rows & columns)
            cells[np.uintp(tap * TILE + n)] = cell
            entry = table[tap * PLANES * TILE + n :]
            upper, lower = (real(1) - down) * scale, down * scale
            entry[0], entry[TILE] = upper * (real(1) - right), upper * right
            entry[2 * TILE], entry[3 * TILE] = lower * (real(1) - right), lower * right
            entry[DOWN * TILE], entry[RIGHT * TILE], entry[MASK * TILE] = down, right, scale
            column += 1
            if column == s.out_width:
                row, column = row + 1, 0


@step
def interpolate(pixels: Array, at: int, s: Sizes, lanes: int, cell: int, table: Array, entry: int) -> Any:
    """Return one sample of up to a vector of channels. Corners outside the map are never read."""
    upper = at + (cell >> 4) * s.interleaved
    lower = upper + s.width * s.interleaved
    if (cell & ALL_CORNERS == ALL_CORNERS) & (lanes == LANES):
        a, b = load(pixels, upper), load(pixels, upper + s.interleaved)
        c, d = load(pixels, lower), load(pixels, lower + s.interleaved)
    else:
        a = load_first(pixels, upper, lanes * (cell & 1))
        b = load_first(pixels, upper + s.interleaved, lanes * (cell >> 1 & 1))
        c = load_first(pixels, lower, lanes * (cell >> 2 & 1))
        d = load_first(pixels, lower + s.interleaved, lanes * (cell >> 3 & 1))
    total = fma(b, table[np.uintp(entry + TILE)], a * table[np.uintp(entry)])
    return fma(d, table[np.uintp(entry + 3 * TILE)], fma(c, table[np.uintp(entry + 2 * TILE)], total))


@step
def sample_columns(
    columns: Array,
    turned: Array,
    pixels: Array,
    cells: Array,
    table: Array,
    s: Sizes,
    image: int,
    span: Any,
    count: int,
) -> None:
    """Fill a row of `columns` for each channel of a span and each tap, in the weight's order."""
    for channel in range(span[0], span[1], LANES):
        at, lanes = channel_at(s, image, channel), min(span[1] - channel, LANES)
        for tap in range(s.taps):
            for n in range(count):
                cell, entry = cells[np.uintp(tap * TILE + n)], tap * PLANES * TILE + n
                store(turned, n * LANES, interpolate(pixels, at, s, lanes, cell, table, entry))
            row = ((channel - span[0]) * s.taps + tap) * TILE
            for n in range(0, count, LANES):
                transpose_square(columns, (row + n, s.taps * TILE), turned, (n * LANES, LANES))


@step
def groups_of(s: Sizes, first: int, end: int) -> tuple[int, int]:
    return first // s.group_in, (end - 1) // s.group_in + 1


@step
def rows_in_group(s: Sizes, group: int, first: int, end: int) -> tuple[int, int, int]:
    """Of the column rows that a span has in a group: the first in the block and in a filter, and how many."""
    low, high = max(first, group * s.group_in), min(end, (group + 1) * s.group_in)
    return (low - first) * s.taps, (low - group * s.group_in) * s.taps, (high - low) * s.taps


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
        else:  # With one vector a pixel, all that a tile samples of a span stays in the first-level cache.
            interleaved = per_group if per_group % LANES else LANES
            pixels = (
                flat(input) if interleaved == 1 else pixel_rows(input.view(-1, interleaved, height, width))
            )
        self.dtype = summed_dtype(input)
        self.sampled = (
            pixels,
            flat(offset),
            flat(torch.empty(0, dtype=self.dtype, device="cpu") if mask is None else mask.to(self.dtype)),
        )
        self.weight = flat(weight.to(self.dtype).contiguous())
        self.sizes = s = Sizes(
            images, channels, height, width, offset.shape[3], offset.shape[2:].numel(), weight.shape[3],
            weight.shape[2:].numel(), stride[0], stride[1], padding[0], padding[1], dilation[0], dilation[1],
            groups, deform_groups, channels // groups, len(weight) // groups, per_group, interleaved,
        )  # fmt: skip
        sampling_cost = 8 * max(channels, LANES * deform_groups)
        self.threads = thread_count(images * s.positions * (weight.numel() + s.taps * sampling_cost))

    def spans(self, length: int) -> tuple[int, int]:
        """Return the length, in whole vectors, and the number of spans of about `length` channels."""
        length = -(-min(length, self.sizes.deform_group_in) // LANES) * LANES
        return length, self.sizes.deform_groups * -(-self.sizes.deform_group_in // length)
