"""Converting NCHW maps to NHWC on several threads: all of them, or only some tiles of 16 pixels."""

from __future__ import annotations

import numpy as np
from torch import Tensor

from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import kernel
from mmops.backends.cpu._runtime.memory import Array, flat
from mmops.backends.cpu._runtime.threads import run_tasks, take, thread_count
from mmops.backends.cpu._simd import LANES
from mmops.backends.cpu._simd.feature_maps import (
    PIXELS_PER_RUN,
    FeatureMaps,
    feature_maps,
    is_channels_last,
    read_rows,
)
from mmops.backends.cpu._simd.matrix import Matrix

ALL_TILES = np.zeros(0, np.bool_)


def as_channels_last(input: Tensor, wanted: Array = ALL_TILES) -> Array:
    """Return `input` as a flat NHWC array. One that is `channels_last` is not copied.

    `wanted` has a flag for each tile of each image. The other tiles are left uninitialised.
    """
    if is_channels_last(input):
        return flat(input)
    fraction = int(np.count_nonzero(wanted)) / len(wanted) if len(wanted) else 1
    rows = flat(memory.empty([input.numel()], input.dtype, sparse=fraction < 0.1))
    run_tasks(
        _transpose, thread_count(4 * fraction * rows.size), rows, feature_maps(input), wanted, len(input)
    )
    return rows


@kernel
def _transpose(queue: Array, rows: Array, maps: FeatureMaps, wanted: Array, images: int) -> None:
    """A task is one run of pixels, within which neighbouring wanted tiles are copied together."""
    channels, pixels = maps.channels, maps.pixels
    tiles, runs = -(-pixels // LANES), -(-pixels // PIXELS_PER_RUN)
    task = take(queue)
    while task < images * runs:
        image, first = task // runs, task % runs * PIXELS_PER_RUN
        end = min(first + PIXELS_PER_RUN, pixels)
        while first < end:
            last = first
            while last < end and (len(wanted) == 0 or wanted[image * tiles + last // LANES]):
                last += LANES
            target = Matrix(rows, (image * pixels + first) * channels, channels)
            read_rows(target, maps, image, (first, min(last, end)), (0, channels))
            first = last + LANES
        task = take(queue)
