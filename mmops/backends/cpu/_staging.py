"""Moving feature maps between NCHW and the order that kernels work in: a row of channels for each pixel."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch import Tensor

from mmops.backends.cpu import _memory, _threads
from mmops.backends.cpu._jit import kernel, step
from mmops.backends.cpu._memory import Array, flat
from mmops.backends.cpu._simd import LANES, load_first, store_first, transpose_tile
from mmops.backends.cpu._threads import take

# A task transposes so many tiles of 16 pixels: long enough runs to read, and few enough rows to write.
_TILES_PER_TASK = 16
# Below so many elements, finding the pixels that RoIs reach costs more than transposing all.
_SMALL_MAP = 1 << 15


def is_channels_last(tensor: Tensor) -> bool:
    """Of a tensor in one of the two formats."""
    return not tensor.is_contiguous()


def pixel_rows(
    input: Tensor, rois: Array = None, scale: float = 1.0, offset: Array = None, gamma: float = 0.0
) -> Array:
    """Return `input` as a flat NHWC array, which for `channels_last` is no copy.

    With `rois`, flat rows of image, x1, y1, x2, y2, only the pixels that they can reach are filled in.
    """
    return rows_or_window(input, rois, scale, offset, gamma, may_window=False)[0]


def rows_or_window(
    input: Tensor, rois: Array, scale: float, offset: Array, gamma: float, may_window: bool = True
) -> tuple[Array, Array]:
    """Return what `pixel_rows` does and an empty array; or room for one RoI's window and the NCHW maps.

    The second is for RoIs that reach few pixels: those of a full copy would each be on a page of their own.
    """
    source = flat(input)
    if is_channels_last(input):
        return source, source[:0]
    images, channels, height, width = input.shape
    if source.size < _SMALL_MAP:
        rows = np.empty_like(source)
        _threads.run(_transpose, 1, rows, source, _ALL, images, channels, height * width)
        return rows, source[:0]
    wanted, share = _ALL, 1.0
    if rois is not None:
        wanted = np.zeros(images * -(-height * width // LANES), np.bool_)
        shifts = rois[:0] if offset is None else offset
        marks, largest = _mark(wanted, rois, shifts, height, width, scale, gamma)
        if may_window and marks < len(wanted) / 4:
            return flat(_memory.empty([largest * channels], input.dtype)), source
        share = np.count_nonzero(wanted) / wanted.size
    rows = flat(_memory.empty([source.size], input.dtype, sparse=share < 0.1))
    threads = _threads.thread_count(4 * share * source.size)
    _threads.run(_transpose, threads, rows, source, wanted, images, channels, height * width)
    return rows, source[:0]


_ALL = np.zeros(0, np.bool_)


@step
def _reach(one: float, other: float, scale: float, shift: float, length: int) -> tuple[int, int]:
    """Return a range of pixels that holds all samples between two edges, however they were rounded."""
    one, other = one * scale, other * scale
    margin = 3 + scale + abs(other - one) * shift + 1e-5 * (abs(one) + abs(other)) * (1 + shift)
    low, high = min(one, other) - margin, max(one, other) + margin
    return int(min(low, length)) if low > 0 else 0, int(max(high, 0)) if high < length else length


@step
def window_of(
    rois: Array, offset: Array, roi: int, height: int, width: int, scale: float, gamma: float
) -> tuple[Any, Any]:
    """Return the ranges of rows and of columns that an RoI can read."""
    per_roi, shift = 5 * len(offset) // len(rois), 0.0
    for at in range(roi * per_roi, (roi + 1) * per_roi):
        shift = abs(offset[at] * gamma) if abs(offset[at] * gamma) > shift else shift
    rows = _reach(rois[5 * roi + 2], rois[5 * roi + 4], scale, shift, height)
    return rows, _reach(rois[5 * roi + 1], rois[5 * roi + 3], scale, shift, width)


@kernel
def _mark(
    wanted: Array, rois: Array, offset: Array, height: int, width: int, scale: float, gamma: float
) -> tuple[int, int]:
    """Mark the tiles in the RoIs' windows. Return the count of marks, and the largest window's pixels."""
    tiles, marks, largest = -(-height * width // LANES), 0, 0
    for roi in range(len(rois) // 5):
        (top, bottom), (left, right) = window_of(rois, offset, roi, height, width, scale, gamma)
        largest = max(largest, (bottom - top) * (right - left))
        for y in range(top, bottom):
            for tile in range((y * width + left) // LANES, -(-(y * width + right) // LANES)):
                wanted[int(rois[5 * roi]) * tiles + tile] = True
                marks += 1
        if marks > 4 * len(wanted):
            for tile in range(len(wanted)):
                wanted[tile] = True
            break
    return marks, largest


@kernel
def _transpose(
    queue: Array, rows: Array, planes: Array, wanted: Array, images: int, channels: int, pixels: int
) -> None:
    tiles = -(-pixels // LANES)
    tasks = -(-tiles // _TILES_PER_TASK)
    task = take(queue)
    while task < images * tasks:
        image, first = task // tasks, task % tasks * _TILES_PER_TASK
        for channel in range(0, channels, LANES):
            for tile in range(first, min(first + _TILES_PER_TASK, tiles)):
                if len(wanted) == 0 or wanted[image * tiles + tile]:
                    pixel = tile * LANES
                    row, plane = (
                        (image * pixels + pixel) * channels + channel,
                        (image * channels + channel) * pixels + pixel,
                    )
                    transpose_tile(
                        rows,
                        row,
                        channels,
                        planes,
                        plane,
                        pixels,
                        min(channels - channel, LANES),
                        min(pixels - pixel, LANES),
                    )
        task = take(queue)


@step
def read_rows(
    rows: Array, stride: int, maps: Array, layout: Any, item: int, pixels: Any, channels: Any
) -> None:
    """Copy a range of `pixels` and of `channels` of one item of `maps` to `rows`, `stride` apart.

    `layout` is the maps' channel count, their pixel count, and whether they are `channels_last`.
    """
    all_channels, all_pixels, channels_last = layout
    for pixel in range(pixels[0], pixels[1], 1 if channels_last else LANES):
        for channel in range(channels[0], channels[1], LANES):
            row, count = (
                (pixel - pixels[0]) * stride + channel - channels[0],
                min(channels[1] - channel, LANES),
            )
            if channels_last:
                at = (item * all_pixels + pixel) * all_channels + channel
                store_first(rows, row, load_first(maps, at, count), count)
            else:
                at = (item * all_channels + channel) * all_pixels + pixel
                transpose_tile(rows, row, stride, maps, at, all_pixels, count, min(pixels[1] - pixel, LANES))


@step
def write_rows(
    rows: Array, stride: int, maps: Array, layout: Any, item: int, pixels: Any, channels: Any
) -> None:
    """The reverse of `read_rows`."""
    all_channels, all_pixels, channels_last = layout
    for pixel in range(pixels[0], pixels[1], 1 if channels_last else LANES):
        for channel in range(channels[0], channels[1], LANES):
            row, count = (
                (pixel - pixels[0]) * stride + channel - channels[0],
                min(channels[1] - channel, LANES),
            )
            if channels_last:
                at = (item * all_pixels + pixel) * all_channels + channel
                store_first(maps, at, load_first(rows, row, count), count)
            else:
                at = (item * all_channels + channel) * all_pixels + pixel
                transpose_tile(maps, at, all_pixels, rows, row, stride, min(pixels[1] - pixel, LANES), count)


def layout_of(maps: Tensor) -> tuple[int, int, bool]:
    """Describe a 4-D tensor for `read_rows` and `write_rows`."""
    _, channels, height, width = maps.shape
    return channels, height * width, is_channels_last(maps)
