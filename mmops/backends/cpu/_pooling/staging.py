"""Making a whole NCHW map into rows of channels, or only those pixels that RoIs can reach."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch import Tensor

from mmops.backends.cpu._pooling.bins import Pooling
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import Array, flat
from mmops.backends.cpu._runtime.threads import run_tasks, take, thread_count
from mmops.backends.cpu._simd.rows import RUN, is_channels_last, layout_of, read_rows
from mmops.backends.cpu._simd.vectors import LANES

# Below so many elements, finding the pixels that RoIs reach costs more than transposing all.
_SMALL_MAP = 1 << 15
_ALL = np.zeros(0, np.bool_)


def reached(input: Tensor, boxes: Array, offset: Array, fields: Any) -> tuple[Array, bool]:
    """Return which tiles of 16 pixels the flat RoIs can read, and whether those are few, counting repeats."""
    if is_channels_last(input) or input.numel() < _SMALL_MAP:
        return _ALL, False
    images, _, height, width = input.shape
    wanted = np.zeros(images * -(-height * width // LANES), np.bool_)
    return wanted, _mark(wanted, boxes, offset, fields) < len(wanted) / 4


def pixel_rows(input: Tensor, wanted: Array = _ALL) -> Array:
    """Return `input` as a flat NHWC array, with the `wanted` tiles filled in. `channels_last` is no copy."""
    source = flat(input)
    if is_channels_last(input):
        return source
    share = int(np.count_nonzero(wanted)) / len(wanted) if len(wanted) else 1
    rows = flat(memory.empty([source.size], input.dtype, sparse=share < 0.1))
    threads = thread_count(4 * share * source.size)
    run_tasks(_transpose, threads, rows, source, layout_of(input), wanted, len(input))
    return rows


@step
def _reach(one: float, other: float, scale: float, shift: float, length: int) -> tuple[int, int]:
    """Return a range of pixels that holds all samples between two edges, however they were rounded."""
    one, other = one * scale, other * scale
    margin = 3 + scale + abs(other - one) * shift + 1e-5 * (abs(one) + abs(other)) * (1 + shift)
    low, high = min(one, other) - margin, max(one, other) + margin
    return int(min(low, length)) if low > 0 else 0, int(max(high, 0)) if high < length else length


@step
def window_of(boxes: Array, offset: Array, roi: int, call: Pooling) -> tuple[Any, Any]:
    """Return the ranges of rows and of columns that an RoI can read."""
    per_roi, shift = 2 * call.bins_y * call.bins_x if len(offset) else 0, 0.0
    for at in range(roi * per_roi, (roi + 1) * per_roi):
        shift = max(shift, abs(offset[at] * call.gamma))
    rows = _reach(boxes[5 * roi + 2], boxes[5 * roi + 4], call.scale, shift, call.height)
    return rows, _reach(boxes[5 * roi + 1], boxes[5 * roi + 3], call.scale, shift, call.width)


@kernel
def _mark(wanted: Array, boxes: Array, offset: Array, fields: Any) -> int:
    """Mark the tiles in the RoIs' windows, and return the count of marks."""
    call = Pooling(*fields)
    tiles, marks = -(-call.height * call.width // LANES), 0
    for roi in range(len(boxes) // 5):
        (top, bottom), (left, right) = window_of(boxes, offset, roi, call)
        for y in range(top, bottom):
            for tile in range((y * call.width + left) // LANES, -(-(y * call.width + right) // LANES)):
                wanted[int(boxes[5 * roi]) * tiles + tile] = True
                marks += 1
        if marks > 4 * len(wanted):
            for tile in range(len(wanted)):
                wanted[tile] = True
            break
    return marks


@kernel
def _transpose(queue: Array, rows: Array, planes: Array, layout: Any, wanted: Array, images: int) -> None:
    channels, pixels, _ = layout
    tiles, runs = -(-pixels // LANES), -(-pixels // RUN)
    task = take(queue)
    while task < images * runs:
        image, first = task // runs, task % runs * RUN
        end = min(first + RUN, pixels)
        while first < end:
            last = first
            while last < end and (len(wanted) == 0 or wanted[image * tiles + last // LANES]):
                last += LANES
            place = (image * pixels + first) * channels, channels
            read_rows(rows, place, planes, layout, image, (first, min(last, end)), (0, channels))
            first = last + LANES
        task = take(queue)
