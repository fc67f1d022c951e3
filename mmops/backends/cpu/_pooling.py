"""Launching a kernel that pools RoIs, or spreads their gradients.

Such a kernel takes the queue, what it writes with its layout, the arrays that it reads, and a `Pooling`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mmops.backends.cpu import _memory, _staging, _threads
from mmops.backends.cpu._memory import flat
from mmops.backends.cpu._simd import LANES

FORMATS = (torch.contiguous_format, torch.channels_last)
# About how many pixels a bin reads.
_TAPS = 12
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


def pool(kernel: Any, input: Tensor, count: int, output_size: Sequence[int], *args: Any) -> Tensor:
    """Run a kernel whose tasks are the `count` RoIs."""
    pooled = _memory.empty(
        (count, input.shape[1], *output_size), input.dtype, _staging.is_channels_last(input)
    )
    _threads.run(kernel, min(threads_for(pooled), count), flat(pooled), _staging.layout_of(pooled), *args)
    return pooled


def spread(kernel: Any, grad_output: Tensor, input: Tensor, *args: Any) -> Tensor:
    """Run a kernel whose tasks are blocks of one image's channels, and return the input's gradient.

    A task adds up its RoIs in their order, so the sums are the same for any number of threads.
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
