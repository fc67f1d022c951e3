"""Running the kernels that `templates` builds.

`boxes` is flat rows of image, x1, y1, x2, y2: an upright box around each RoI. `offset` moves their bins,
unless it is empty. `regions` describes the RoIs to the op's own steps. `chosen` has the numbers of the RoIs
that belong to this map, unless all do.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from mmops.backends.cpu._pooling.bins import Pooling
from mmops.backends.cpu._pooling.windows import tiles_read
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.memory import Array, flat
from mmops.backends.cpu._runtime.threads import run_tasks, thread_count
from mmops.backends.cpu._simd import LANES
from mmops.backends.cpu._simd.channels_last import as_channels_last
from mmops.backends.cpu._simd.feature_maps import feature_maps, is_channels_last

FORMATS = (torch.contiguous_format, torch.channels_last)
CHANNELS_PER_TASK = 128
_PIXELS_PER_BIN = 12  # Roughly.
_BAND_ROWS = 12


def describe(
    input: Tensor,
    output_size: Sequence[int],
    scale: float,
    ratio: int = 0,
    aligned: bool = True,
    gamma: float = 0.0,
) -> Pooling:
    return Pooling._make((*input.shape, *output_size, scale, ratio, aligned, gamma))


def threads_for(pooled: Tensor, chosen: Array | None = None) -> int:
    count, channels, bins_y, bins_x = pooled.shape
    count = count if chosen is None else len(chosen)
    return thread_count(_PIXELS_PER_BIN * count * bins_y * bins_x * max(channels, 4 * LANES))


def spatial_order(boxes: Array, call: Pooling, chosen: Array | None = None) -> Array:
    """Order RoIs by image, band of rows and x, so that each finds pixels of the last in the cache."""
    rows = boxes.reshape(-1, 5)
    image, x1, y1, _, _ = (rows if chosen is None else rows[chosen]).T
    with np.errstate(all="ignore"):
        order = np.lexsort((x1, np.floor(y1 * (call.scale / _BAND_ROWS)), image))
    return order if chosen is None else chosen[order]


def roi_tasks(boxes: Array, call: Pooling, threads: int, chosen: Array | None) -> Array | None:
    """Return the `order` for a kernel whose threads take RoIs until they get one past the last."""
    count = len(boxes) // 5
    if chosen is None:
        return spatial_order(boxes, call) if count > LANES else None
    return np.concatenate([spatial_order(boxes, call, chosen), [count] * threads])


def pixels_read(
    input: Tensor, boxes: Array, offset: Array, call: Pooling, chosen: Array | None = None
) -> Array:
    """Return `input` as a flat NHWC array, of which only what the RoIs can read is sure to be filled in."""
    wanted, _ = tiles_read(input, boxes, offset, call, chosen)
    return as_channels_last(input, wanted)


def empty_result(input: Tensor, count: int, call: Pooling) -> Tensor:
    shape = count, call.channels, call.bins_y, call.bins_x
    return memory.empty(shape, input.dtype, is_channels_last(input))


def forward(
    kernel: Callable[..., None], input: Tensor, boxes: Array, offset: Array, regions: object, call: Pooling
) -> Tensor:
    """Run a `forward_kernel`."""
    pooled = empty_result(input, len(boxes) // 5, call)
    pool_into(pooled, kernel, input, boxes, offset, regions, call)
    return pooled


def pool_into(
    pooled: Tensor,
    kernel: Callable[..., None],
    input: Tensor,
    boxes: Array,
    offset: Array,
    regions: object,
    call: Pooling,
    chosen: Array | None = None,
) -> None:
    """Let a `forward_kernel` fill the RoIs' rows of `pooled`.

    Where the RoIs read few pixels of NCHW maps, each transposes its own window. In a copy of the whole map,
    each of those pixels would be on a page of its own.
    """
    count = len(boxes) // 5 if chosen is None else len(chosen)
    if count == 1:
        pixels, by_window, threads = flat(input), not is_channels_last(input), 1
    else:
        wanted, by_window = tiles_read(input, boxes, offset, call, chosen)
        pixels = flat(input) if by_window else as_channels_last(input, wanted)
        threads = min(threads_for(pooled, chosen), count)
    args = flat(pooled), is_channels_last(pooled), pixels, by_window, boxes, offset, regions, call
    run_tasks(kernel, threads, *args, order=roi_tasks(boxes, call, threads, chosen))


def backward(
    kernel: Callable[..., None],
    grad_output: Tensor,
    input: Tensor,
    boxes: Array,
    regions: object,
    call: Pooling,
    reads_input: bool = False,
    chosen: Array | None = None,
) -> Tensor:
    """Run a `backward_kernel`, and return the input's gradient."""
    images, channels, height, width = input.shape
    threads = max(threads_for(grad_output, chosen), thread_count(4 * input.numel()))
    per_task = min(-(-channels // (-(-threads // images) * LANES)) * LANES, CHANNELS_PER_TASK)
    grad_input = memory.empty(input.shape, input.dtype, is_channels_last(input))
    nothing = boxes[:0]
    pixels = pixels_read(input, boxes, nothing, call, chosen) if reads_input else nothing
    maps = feature_maps(grad_input), feature_maps(grad_output), pixels
    threads = min(threads, images * -(-channels // per_task))
    sums = flat(memory.empty([threads * height * width * per_task], memory.summed_dtype(input)))
    order = spatial_order(boxes, call, chosen)
    run_tasks(kernel, threads, sums, per_task, *maps, order, boxes, regions, call)
    return grad_input
