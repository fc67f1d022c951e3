"""Copying between feature maps and the order that kernels work in: a row of channels for each pixel."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from torch import Tensor

from mmops.backends.cpu._runtime.jit import Step, step
from mmops.backends.cpu._runtime.memory import Array, flat
from mmops.backends.cpu._simd import LANES, load_first, store_first
from mmops.backends.cpu._simd.matrix import Matrix
from mmops.backends.cpu._simd.transpose import transpose_tile

Range: TypeAlias = tuple[int, int]  # The first and the end, as `range` takes them.

# Pixels that are transposed for all channels before the next: long runs of a plane, and few enough rows.
PIXELS_PER_RUN = 16 * LANES


class FeatureMaps(NamedTuple):
    """A tensor of `(N, channels, pixels)`, which is stored so or as `(N, pixels, channels)`."""

    data: Array
    channels: int
    pixels: int
    channels_last: bool


def is_channels_last(tensor: Tensor) -> bool:
    """Tell the format of a tensor that is contiguous or `channels_last`."""
    return not tensor.is_contiguous()


def feature_maps(tensor: Tensor) -> FeatureMaps:
    _, channels, height, width = tensor.shape
    return FeatureMaps(flat(tensor), channels, height * width, is_channels_last(tensor))


def swap_axes(maps: FeatureMaps) -> FeatureMaps:
    """View pixels as channels and channels as pixels, so that a row that is copied is one channel."""
    return FeatureMaps(maps.data, maps.pixels, maps.channels, not maps.channels_last)


def _copier(reads: bool) -> Step:
    @step
    def copy(rows: Matrix, maps: FeatureMaps, item: int, pixels: Range, channels: Range) -> None:
        """Copy `maps[item, channels, pixels]` to `rows` or from them. Each pixel has a row."""
        (first, end), (first_channel, end_channel), (data, origin, stride) = pixels, channels, rows
        origin -= first * stride + first_channel
        if maps.channels_last:
            for pixel in range(first, end):
                row, at = origin + pixel * stride, (item * maps.pixels + pixel) * maps.channels
                for channel in range(first_channel, end_channel, LANES):
                    count = min(end_channel - channel, LANES)
                    if reads:
                        store_first(data, row + channel, load_first(maps.data, at + channel, count), count)
                    else:
                        store_first(maps.data, at + channel, load_first(data, row + channel, count), count)
            return
        for run in range(first, end, PIXELS_PER_RUN):
            for channel in range(first_channel, end_channel, LANES):
                count, plane = (
                    min(end_channel - channel, LANES),
                    (item * maps.channels + channel) * maps.pixels,
                )
                for start in range(run, min(run + PIXELS_PER_RUN, end), LANES):
                    pixel = max(min(start, end - LANES), first)  # An overlap is quicker than an edge.
                    by_pixel = Matrix(data, origin + pixel * stride + channel, stride)
                    by_channel = Matrix(maps.data, plane + pixel, maps.pixels)
                    if reads:
                        transpose_tile(by_pixel, by_channel, count, min(end - pixel, LANES))
                    else:
                        transpose_tile(by_channel, by_pixel, min(end - pixel, LANES), count)

    return copy


read_rows, write_rows = _copier(reads=True), _copier(reads=False)
