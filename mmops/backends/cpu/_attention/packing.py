"""Packing the values of deformable attention, one head and 32 channels at a time.

The packed copy is dense, so that it stays in cache, and its maps are padded with zeros, so that no corner of
a sample needs a test. A pixel of it is two vectors, or one for a head of up to 16 channels.
"""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

import numpy as np
from torch import Tensor

from mmops.backends.cpu._runtime.jit import step
from mmops.backends.cpu._runtime.memory import Array, flat
from mmops.backends.cpu._runtime.threads import thread_count
from mmops.backends.cpu._simd import LANES, Vector, load_first, prefetch, store_first

PIXEL = 2 * LANES  # The most channels of a packed pixel.
_PREFETCH_DISTANCE = 16
_SPARE_BYTES = 48 << 20

Pixel: TypeAlias = tuple[Vector, Vector]


class Attention(NamedTuple):
    """What the kernels share. A row is one head of one query, with `samples` samples over all levels."""

    locations: Array
    weights: Array
    levels: Array  # Flat rows of width, height, first pixel when packed, and first position in the value.
    by_sample: Array  # (3, padded_samples): the first three of those, for each sample's level.
    sides: Array  # (2, padded_samples): the widths and heights again, as floats.
    images: int
    positions: int  # Of the value.
    queries: int
    heads: int
    channels: int  # Of a head.
    samples: int
    padded_samples: int  # In whole vectors.
    pixel: int  # The channels of a packed pixel: `LANES` or `PIXEL`.
    packed_size: int


def plan(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> tuple[int, Attention]:
    """Lay the levels out, and choose how many threads to run, each of which has a packed copy.

    A level has a row of zeros above and below, and one zero between its rows. Pixels 0 and 1 are zeros too.
    """
    images, positions, heads, channels = value.shape
    queries, _, _, points = weights.shape[1:]
    levels, pixels = [], 2
    for (height, width), start in zip(shapes.tolist(), starts.tolist(), strict=True):
        height, width = (height, width) if height and width else (0, 0)
        levels.append((width, height, pixels + width + 2, start))
        pixels += (height + 2) * (width + 1) + 1
    table, samples, coordinates = np.array(levels), len(levels) * points, flat(locations)
    padded = -(-samples // LANES) * LANES
    by_sample = np.zeros((3, padded), np.int64)
    by_sample[:, :samples] = table[:, :3].T.repeat(points, axis=1)
    tables = table.ravel(), by_sample.ravel(), by_sample[:2].astype(coordinates.dtype).ravel()
    pixel = LANES if channels <= LANES else PIXEL
    sizes = images, positions, queries, heads, channels, samples, padded, pixel, pixels * pixel
    affordable = max((value.nbytes + _SPARE_BYTES) // (pixels * pixel * coordinates.itemsize), 1)
    threads = min(thread_count(4 * channels * weights.numel() + value.numel()), affordable)
    return threads, Attention(coordinates, flat(weights), *tables, *sizes)


@step
def load_pair(array: Array, at: int, count: int) -> tuple[Vector, Vector]:
    """Load up to 32 elements."""
    return load_first(array, at, count), load_first(array, at + LANES, count - LANES)


@step
def store_pair(array: Array, at: int, pair: tuple[Vector, Vector], count: int) -> None:
    low, high = pair
    store_first(array, at, low, count)
    if count > LANES:  # A masked store is slow on some processors, even of no lanes.
        store_first(array, at + LANES, high, count - LANES)


@step
def prefetch_pair(array: Array, at: int) -> None:
    """A head's rows and positions lie too far apart for the processor to see them coming."""
    prefetch(array, at)
    prefetch(array, at + LANES)


@step
def copy_packed(
    call: Attention, packed: Array, value: Array, image: int, channel: int, count: int, packs: bool
) -> None:
    """Pack up to 32 of `count` channels of an image, or unpack them. `channel` counts through all heads."""
    levels, stride = call.levels, call.heads * call.channels
    for row in range(0, len(levels), 4):
        width, height, first_pixel, start = levels[row], levels[row + 1], levels[row + 2], levels[row + 3]
        at = (image * call.positions + start) * stride + channel
        for y in range(height):
            pixel = (first_pixel + y * (width + 1)) * call.pixel
            for _ in range(width):
                prefetch_pair(value, at + _PREFETCH_DISTANCE * stride)
                if packs:
                    store_pair(packed, pixel, load_pair(value, at, count), call.pixel)
                else:
                    store_pair(value, at, load_pair(packed, pixel, call.pixel), count)
                at, pixel = at + stride, pixel + call.pixel
