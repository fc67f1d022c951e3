"""Launching a kernel that pools RoIs, or spreads their gradients.

Such a kernel takes the queue, what it writes with its layout, the arrays that it reads, and a `Pooling`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmops.backends.cpu import _memory, _staging, _threads
from mmops.backends.cpu._bins import Pooling
from mmops.backends.cpu._memory import Array, flat
from mmops.backends.cpu._simd import LANES

FORMATS = (torch.contiguous_format, torch.channels_last)
# About how many pixels a bin reads.
_TAPS = 12
_BAND_ROWS = 12
_CHANNELS_PER_TASK = 128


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
    return _threads.thread_count(_TAPS * count * bins_y * bins_x * max(channels, 4 * LANES))


def nearby_order(rois: Array, scale: float) -> Array:
    """Order flat RoIs by image, band of rows and x, so that each finds pixels of the last in the cache."""
    rois = rois.reshape(-1, 5)
    with np.errstate(all="ignore"):
        return np.lexsort((rois[:, 1], np.floor(rois[:, 2] * (scale / _BAND_ROWS)), rois[:, 0]))


def pool(
    kernel: Any,
    input: Tensor,
    count: int,
    output_size: Sequence[int],
    *args: Any,
    order: Array = None,
    alone: bool = False,
) -> Tensor:
    """Run a kernel whose tasks are the `count` RoIs: in that `order`, and if `alone` on one thread."""
    channels, channels_last = input.shape[1], _staging.is_channels_last(input)
    pooled = _memory.empty((count, channels, *output_size), input.dtype, channels_last)
    layout = channels, output_size[0] * output_size[1], channels_last
    threads = 1 if alone or count == 1 else min(threads_for(pooled), count)
    _threads.run(kernel, threads, flat(pooled), layout, *args, order=order)
    return pooled


def pool_binwise(kernel: Any, input: Tensor, rois: Tensor, call: Any) -> Tensor:
    """Run a kernel that `_binwise.pooling_kernel` made."""
    boxes, named = flat(rois), Pooling(*call)
    rows, order = _staging.pixel_rows(input, boxes, named.scale), nearby_order(boxes, named.scale)
    return pool(kernel, input, len(order), (named.bins_y, named.bins_x), rows, boxes, call, order=order)


def spread_binwise(kernel: Any, grad_output: Tensor, input: Tensor, rois: Tensor, call: Any) -> Tensor:
    """Run a kernel that `_binwise.spreading_kernel` made."""
    rows = _staging.pixel_rows(input, flat(rois), Pooling(*call).scale)
    return spread(kernel, grad_output, input, rows, flat(rois), call)


def spread(kernel: Any, grad_output: Tensor, input: Tensor, *args: Any) -> Tensor:
    """Run a kernel whose tasks are blocks of one image's channels, and return the input's gradient.

    A task adds up its RoIs in a fixed order, so the sums are the same for any number of threads.
    """
    images, channels = input.shape[:2]
    threads = max(threads_for(grad_output), _threads.thread_count(4 * input.numel()))
    blocks = -(-threads // images)
    block = min(-(-channels // (blocks * LANES)) * LANES, _CHANNELS_PER_TASK)
    gradient = _memory.empty(input.shape, input.dtype, _staging.is_channels_last(input))
    pixels, summed = input.shape[2] * input.shape[3], _memory.summed_dtype(input)

    def with_scratch(queue: Any, *args: Any) -> None:
        kernel(queue, flat(_memory.empty([pixels * block], summed)), block, *args)

    upstream = flat(grad_output), _staging.layout_of(grad_output)
    threads = min(threads, images * -(-channels // block))
    _threads.run(with_scratch, threads, flat(gradient), _staging.layout_of(gradient), *upstream, *args)
    return gradient
