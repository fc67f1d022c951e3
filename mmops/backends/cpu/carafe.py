"""CARAFE, on blocks of four vectors of channels.

A task goes down a band of rows. It keeps the rows that a window spans in a ring, as a block of channels for
each pixel, so that the map is never transposed as a whole. Backward gathers, and so has no conflicts.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import ALL_DTYPES, Array, flat, summed_dtype
from mmops.backends.cpu._runtime.scratch import clear, scratch
from mmops.backends.cpu._runtime.threads import run_tasks, take, thread_count
from mmops.backends.cpu._simd.blocks import add_scaled, block_loader, dot, store_block
from mmops.backends.cpu._simd.rows import is_channels_last, layout_of, read_rows, write_rows
from mmops.backends.cpu._simd.vectors import LANES, lane_sum, splat

_BLOCK = 4 * LANES
_load_block = block_loader(4)


class Sizes(NamedTuple):
    images: int
    groups: int
    group_channels: int
    height: int
    width: int
    window: int
    scale: int
    bands: int


@step
def _band(s: Sizes, task: int) -> tuple[int, int, int, int]:
    """Return a task's image and group, and its first and its end row."""
    maps, band = task // s.bands, task % s.bands
    return maps // s.groups, maps % s.groups, band * s.height // s.bands, (band + 1) * s.height // s.bands


@step
def _reassemble_row(row: Array, ring: Array, masks: Array, s: Sizes, y: int) -> None:
    """Fill the output rows that come from row `y`. `masks` starts at their first pixel."""
    out_width, padded = s.width * s.scale, s.width + s.window - 1
    plane, zero, top = s.height * s.scale * out_width, splat(row, 0), y % s.window
    for x in range(s.width):
        for sub_y in range(s.scale):
            for pixel in range(sub_y * out_width + x * s.scale, sub_y * out_width + (x + 1) * s.scale):
                sums, slot, tap = (zero, zero, zero, zero), top, np.uintp(pixel)
                for _ in range(s.window):
                    for source in range(slot * padded + x, slot * padded + x + s.window):
                        sums = add_scaled(sums, _load_block(ring, source * _BLOCK, _BLOCK), masks[tap])
                        tap += np.uintp(plane)
                    slot = slot + 1 if slot + 1 < s.window else 0
                store_block(row, pixel * _BLOCK, sums)


@kernel
def _reassemble(
    queue: Array, output: Array, out_layout: Any, features: Array, layout: Any, masks: Array, s: Sizes
) -> None:
    reach, padded, row_size = s.window // 2, s.width + s.window - 1, s.width * s.scale * s.scale
    ring, row = scratch(masks, s.window * padded * _BLOCK), scratch(masks, row_size * _BLOCK)
    task = take(queue)
    while task < s.images * s.groups * s.bands:
        image, group, top, bottom = _band(s, task)
        group_masks = masks[task // s.bands * s.window * s.window * s.height * row_size :]
        for first in range(group * s.group_channels, (group + 1) * s.group_channels, _BLOCK):
            channels = (first, min(first + _BLOCK, (group + 1) * s.group_channels))
            clear(ring)
            for y in range(top - 2 * reach, bottom):
                entering, slot = y + reach, (y + 2 * reach) % s.window
                line = ring[(slot * padded + reach) * _BLOCK : (slot * padded + reach + s.width) * _BLOCK]
                if 0 <= entering < s.height:
                    pixels = (entering * s.width, (entering + 1) * s.width)
                    read_rows(line, (0, _BLOCK), features, layout, image, pixels, channels)
                else:
                    clear(line)
                if y >= top:
                    _reassemble_row(row, ring, group_masks[y * row_size :], s, y)
                    write_rows(
                        row,
                        (0, _BLOCK),
                        output,
                        out_layout,
                        image,
                        (y * row_size, (y + 1) * row_size),
                        channels,
                    )
        task = take(queue)


@step
def _differentiate_row(row: Array, ring: Array, masks: Array, grad_masks: Array, s: Sizes, y: int) -> None:
    """Replace row `y` of the features by its gradient, and add to those of the masks that weigh it."""
    reach, out_width, row_size = s.window // 2, s.width * s.scale, s.width * s.scale * s.scale
    plane, zero = s.height * row_size, splat(row, 0)
    top, bottom = max(y - reach, 0), min(y + reach + 1, s.height)
    top_slot = top % s.window
    for x in range(s.width):
        feature, sums, slot = _load_block(row, x * _BLOCK, _BLOCK), (zero, zero, zero, zero), top_slot
        for centre_y in range(top, bottom):
            for centre_x in range(max(x - reach, 0), min(x + reach + 1, s.width)):
                tap = (y - centre_y + reach) * s.window + x - centre_x + reach
                for sub_y in range(s.scale):
                    start = sub_y * out_width + centre_x * s.scale
                    for pixel in range(start, start + s.scale):
                        grad = _load_block(ring, (slot * row_size + pixel) * _BLOCK, _BLOCK)
                        at = np.uintp(tap * plane + centre_y * row_size + pixel)
                        sums = add_scaled(sums, grad, masks[at])
                        grad_masks[at] += lane_sum(dot(grad, feature))
            slot = slot + 1 if slot + 1 < s.window else 0
        store_block(row, x * _BLOCK, sums)


@kernel
def _differentiate(
    queue: Array,
    grad_features: Array,
    grad_masks: Array,
    grad_output: Array,
    out_layout: Any,
    features: Array,
    layout: Any,
    masks: Array,
    s: Sizes,
) -> None:
    reach, row_size = s.window // 2, s.width * s.scale * s.scale
    ring, row = scratch(masks, s.window * row_size * _BLOCK), scratch(masks, s.width * _BLOCK)
    task = take(queue)
    while task < s.images * s.groups * s.bands:
        image, group, top, bottom = _band(s, task)
        at = task // s.bands * s.window * s.window * s.height * row_size
        for first in range(group * s.group_channels, (group + 1) * s.group_channels, _BLOCK):
            channels = (first, min(first + _BLOCK, (group + 1) * s.group_channels))
            is_partial = channels[1] - first < _BLOCK  # Then the unused lanes must add nothing to the sums.
            if is_partial:
                clear(ring)
            for y in range(top - 2 * reach, bottom):
                entering = y + reach
                if 0 <= entering < s.height:
                    line, pixels = (
                        ring[entering % s.window * row_size * _BLOCK :],
                        (entering * row_size, (entering + 1) * row_size),
                    )
                    read_rows(line, (0, _BLOCK), grad_output, out_layout, image, pixels, channels)
                if y >= top:
                    if is_partial:
                        clear(row)
                    pixels = (y * s.width, (y + 1) * s.width)
                    read_rows(row, (0, _BLOCK), features, layout, image, pixels, channels)
                    _differentiate_row(row, ring, masks[at:], grad_masks[at:], s, y)
                    write_rows(row, (0, _BLOCK), grad_features, layout, image, pixels, channels)
        task = take(queue)


def _plan(features: Tensor, window: int, groups: int, scale: int) -> tuple[int, Sizes]:
    """Return the number of threads and the sizes. Bands are few, since each reads the rows around it too."""
    images, channels, height, width = features.shape
    threads = thread_count(features.numel() * (window * scale) ** 2)
    bands = min(-(-(2 * threads - 1) // (images * groups)), height)
    return threads, Sizes(images, groups, channels // groups, height, width, window, scale, bands)


@backend.kernel("carafe", dtypes=ALL_DTYPES, memory_format=(torch.contiguous_format, torch.channels_last))
def carafe(features: Tensor, masks: Tensor, *options: int) -> Tensor:
    threads, sizes = _plan(features, *options)
    output = memory.empty((*features.shape[:2], *masks.shape[2:]), features.dtype, is_channels_last(features))
    inputs = flat(features), layout_of(features), flat(masks.to(summed_dtype(features)))
    run_tasks(_reassemble, threads, flat(output), layout_of(output), *inputs, sizes)
    return output


@carafe.backward(deterministic=True)
def carafe_backward(
    grad_output: Tensor, features: Tensor, masks: Tensor, *options: int
) -> tuple[Tensor, Tensor]:
    threads, sizes = _plan(features, *options)
    grad_features = memory.empty(features.shape, features.dtype, is_channels_last(features))
    grad_masks = memory.empty(masks.shape, summed_dtype(features)).zero_()
    inputs = flat(features), layout_of(features), flat(masks.to(grad_masks.dtype))
    upstream = flat(grad_output), layout_of(grad_output)
    run_tasks(_differentiate, threads, flat(grad_features), flat(grad_masks), *upstream, *inputs, sizes)
    return grad_features, grad_masks.to(masks.dtype)
