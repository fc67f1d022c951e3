"""Copying between feature maps and the order that kernels work in: a row of channels for each pixel."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from mmops.backends.cpu._runtime.jit import step
from mmops.backends.cpu._runtime.memory import Array
from mmops.backends.cpu._simd.transposing import transpose_tile
from mmops.backends.cpu._simd.vectors import LANES, load_first, store_first

# Pixels that are transposed for all channels before the next: long runs of a plane, and few enough rows.
RUN = 16 * LANES


def is_channels_last(tensor: Tensor) -> bool:
    """Of a tensor in one of the two formats."""
    return not tensor.is_contiguous()


def layout_of(maps: Tensor) -> tuple[int, int, bool]:
    """Return the maps' count of channels and of pixels, and whether they are `channels_last`."""
    _, channels, height, width = maps.shape
    return channels, height * width, is_channels_last(maps)


def _copier(reads: bool) -> Any:
    @step
    def copy(
        rows: Array, place: Any, maps: Array, layout: Any, item: int, pixels: Any, channels: Any
    ) -> None:
        """Copy a range of `pixels` and of `channels` of one item of `maps`, to `rows` or from them.

        `place` is where the first row starts, and the distance between rows.
        """
        all_channels, all_pixels, channels_last = layout
        (first, end), stride = pixels, place[1]
        origin = place[0] - first * stride - channels[0]
        if channels_last:
            for pixel in range(first, end):
                row, at = origin + pixel * stride, (item * all_pixels + pixel) * all_channels
                for channel in range(channels[0], channels[1], LANES):
                    count = min(channels[1] - channel, LANES)
                    if reads:
                        store_first(rows, row + channel, load_first(maps, at + channel, count), count)
                    else:
                        store_first(maps, at + channel, load_first(rows, row + channel, count), count)
            return
        for run in range(first, end, RUN):
            for channel in range(channels[0], channels[1], LANES):
                count, plane = min(channels[1] - channel, LANES), (item * all_channels + channel) * all_pixels
                for start in range(run, min(run + RUN, end), LANES):
                    pixel = max(min(start, end - LANES), first)  # An overlap is quicker than an edge.
                    in_rows, in_maps = (
                        (origin + pixel * stride + channel, stride),
                        (plane + pixel, all_pixels),
                    )
                    if reads:
                        transpose_tile(rows, in_rows, maps, in_maps, (count, min(end - pixel, LANES)))
                    else:
                        transpose_tile(maps, in_maps, rows, in_rows, (min(end - pixel, LANES), count))

    return copy


read_rows, write_rows = _copier(reads=True), _copier(reads=False)
