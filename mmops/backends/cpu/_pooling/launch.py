"""Launching the kernels that `binwise` builds.

`boxes` is flat rows of image, x1, y1, x2, y2 that hold each RoI, and `offset` what moves its bins, which may
be empty. `regions` is whatever the op's own steps read.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmops.backends.cpu._pooling import staging
from mmops.backends.cpu._pooling.bins import Pooling
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.memory import Array, flat
from mmops.backends.cpu._runtime.threads import run_tasks, thread_count
from mmops.backends.cpu._simd.rows import is_channels_last, layout_of
from mmops.backends.cpu._simd.vectors import LANES

FORMATS = (torch.contiguous_format, torch.channels_last)
CHANNELS_PER_TASK = 128
# About how many pixels a bin reads.
_TAPS = 12
_BAND_ROWS = 12


def describe(
    input: Tensor,
    output_size: Sequence[int],
    scale: float,
    ratio: int = 0,
    aligned: bool = True,
    gamma: float = 0.0,
) -> tuple[Any, ...]:
    """Return the fields of a `Pooling`."""
    return (*input.shape, *output_size, scale, ratio, aligned, gamma)


def threads_for(pooled: Tensor) -> int:
    count, channels, bins_y, bins_x = pooled.shape
    return thread_count(_TAPS * count * bins_y * bins_x * max(channels, 4 * LANES))


def nearby_order(boxes: Array, fields: Any) -> Array:
    """Order RoIs by image, band of rows and x, so that each finds pixels of the last in the cache."""
    boxes = boxes.reshape(-1, 5)
    with np.errstate(all="ignore"):
        bands = np.floor(boxes[:, 2] * (Pooling(*fields).scale / _BAND_ROWS))
        return np.lexsort((boxes[:, 1], bands, boxes[:, 0]))


def pool(kernel: Any, input: Tensor, boxes: Array, offset: Array, regions: Any, fields: Any) -> Tensor:
    """Run a kernel whose tasks are the RoIs.

    Where those reach few pixels of NCHW maps, each transposes its own window. In a copy of the whole map,
    each of those pixels would be on a page of its own.
    """
    count, channels_last = len(boxes) // 5, is_channels_last(input)
    pooled = memory.empty((count, fields[1], *fields[4:6]), input.dtype, channels_last)
    if count == 1:
        rows, is_planar, threads = flat(input), not channels_last, 1
    else:
        wanted, is_planar = staging.reached(input, boxes, offset, fields)
        rows = flat(input) if is_planar else staging.pixel_rows(input, wanted)
        threads = min(threads_for(pooled), count)
    order = nearby_order(boxes, fields) if count > LANES else None
    args = flat(pooled), channels_last, rows, is_planar, boxes, offset, regions, fields
    run_tasks(kernel, threads, *args, order=order)
    return pooled


def reached_rows(input: Tensor, boxes: Array, offset: Array, fields: Any) -> Array:
    return staging.pixel_rows(input, staging.reached(input, boxes, offset, fields)[0])


def spread(
    kernel: Any,
    grad_output: Tensor,
    input: Tensor,
    boxes: Array,
    regions: Any,
    fields: Any,
    reads: bool = False,
) -> Tensor:
    """Return the input's gradient, from a kernel that gets the input's values only if it `reads` them.

    A task is a block of one image's channels. It adds up its RoIs in a fixed order, so the sums are the same
    for any number of threads.
    """
    images, channels, height, width = input.shape
    threads = max(threads_for(grad_output), thread_count(4 * input.numel()))
    block = min(-(-channels // (-(-threads // images) * LANES)) * LANES, CHANNELS_PER_TASK)
    gradient = memory.empty(input.shape, input.dtype, is_channels_last(input))
    rows = reached_rows(input, boxes, boxes[:0], fields) if reads else boxes[:0]
    maps = flat(gradient), layout_of(gradient), flat(grad_output), layout_of(grad_output), rows
    threads = min(threads, images * -(-channels // block))
    sums = flat(memory.empty([threads * height * width * block], memory.summed_dtype(input)))
    run_tasks(kernel, threads, sums, block, *maps, nearby_order(boxes, fields), boxes, regions, fields)
    return gradient
