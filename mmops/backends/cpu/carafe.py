"""CARAFE, on blocks of four vectors of channels.

A task goes down a band of rows. It keeps the rows that a window spans in a ring buffer, as a block of
channels for each pixel, so that the map is never transposed as a whole. Backward gathers too, and so no two
tasks write to one element.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import ALL_DTYPES, Array, flat, summed_dtype
from mmops.backends.cpu._runtime.scratch import clear, scratch
from mmops.backends.cpu._runtime.threads import run_tasks, take, thread_count
from mmops.backends.cpu._simd import LANES, lane_sum, splat
from mmops.backends.cpu._simd.blocks import add_scaled, block_loader, dot, store_block
from mmops.backends.cpu._simd.feature_maps import (
    FeatureMaps,
    feature_maps,
    is_channels_last,
    read_rows,
    write_rows,
)
from mmops.backends.cpu._simd.matrix import Matrix

_BLOCK = 4 * LANES
_load_block = block_loader(4)


class Sizes(NamedTuple):
    images: int
    groups: int
    group_channels: int
    height: int
    width: int
    window: int  # The side of a mask.
    scale: int
    bands: int  # Of each group of each image.


@step
def _band(s: Sizes, task: int) -> tuple[int, int, int, int]:
    """Return a task's image and group, and its first and its end row."""
    maps, band = task // s.bands, task % s.bands
    return maps // s.groups, maps % s.groups, band * s.height // s.bands, (band + 1) * s.height // s.bands


@step
def _reassemble_row(row: Array, ring: Array, masks: Array, s: Sizes, y: int) -> None:
    """Fill the output rows that come from row `y`. `masks` starts at their first pixel."""
    out_width, padded_width = s.width * s.scale, s.width + s.window - 1
    plane, zero, top = s.height * s.scale * out_width, splat(row, 0), y % s.window
    for x in range(s.width):
        for sub_y in range(s.scale):
            for pixel in range(sub_y * out_width + x * s.scale, sub_y * out_width + (x + 1) * s.scale):
                sums, slot, tap = (zero, zero, zero, zero), top, np.uintp(pixel)
                for _ in range(s.window):
                    for source in range(slot * padded_width + x, slot * padded_width + x + s.window):
                        sums = add_scaled(sums, _load_block(ring, source * _BLOCK, _BLOCK), masks[tap])
                        tap += np.uintp(plane)
                    slot = slot + 1 if slot + 1 < s.window else 0
                store_block(row, pixel * _BLOCK, sums)


@kernel
def _reassemble(queue: Array, output: FeatureMaps, features: FeatureMaps, masks: Array, s: Sizes) -> None:
    radius, padded_width = s.window // 2, s.width + s.window - 1
    out_pixels = s.width * s.scale * s.scale  # Those that come from one row of the features.
    ring, row = scratch(masks, s.window * padded_width * _BLOCK), scratch(masks, out_pixels * _BLOCK)
    task = take(queue)
    while task < s.images * s.groups * s.bands:
        image, group, top, bottom = _band(s, task)
        group_masks = masks[task // s.bands * s.window * s.window * s.height * out_pixels :]
        for first in range(group * s.group_channels, (group + 1) * s.group_channels, _BLOCK):
            channels = (first, min(first + _BLOCK, (group + 1) * s.group_channels))
            clear(ring)
            for y in range(top - 2 * radius, bottom):
                entering, slot = y + radius, (y + 2 * radius) % s.window
                line = ring[
                    (slot * padded_width + radius) * _BLOCK : (slot * padded_width + radius + s.width)
                    * _BLOCK
                ]
                if 0 <= entering < s.height:
                    pixels = (entering * s.width, (entering + 1) * s.width)
                    read_rows(Matrix(line, 0, _BLOCK), features, image, pixels, channels)
                else:
                    clear(line)
                if y >= top:
                    _reassemble_row(row, ring, group_masks[y * out_pixels :], s, y)
                    write_rows(
                        Matrix(row, 0, _BLOCK),
                        output,
                        image,
                        (y * out_pixels, (y + 1) * out_pixels),
                        channels,
                    )
        task = take(queue)


@step
def _differentiate_row(row: Array, ring: Array, masks: Array, grad_masks: Array, s: Sizes, y: int) -> None:
    """Replace row `y` of the features by its gradient, and add to those of the masks that weigh it."""
    radius, out_width, out_pixels = s.window // 2, s.width * s.scale, s.width * s.scale * s.scale
    plane, zero = s.height * out_pixels, splat(row, 0)
    top, bottom = max(y - radius, 0), min(y + radius + 1, s.height)
    top_slot = top % s.window
    for x in range(s.width):
        feature, sums, slot = _load_block(row, x * _BLOCK, _BLOCK), (zero, zero, zero, zero), top_slot
        for centre_y in range(top, bottom):
            for centre_x in range(max(x - radius, 0), min(x + radius + 1, s.width)):
                tap = (y - centre_y + radius) * s.window + x - centre_x + radius
                for sub_y in range(s.scale):
                    start = sub_y * out_width + centre_x * s.scale
                    for pixel in range(start, start + s.scale):
                        grad = _load_block(ring, (slot * out_pixels + pixel) * _BLOCK, _BLOCK)
                        at = np.uintp(tap * plane + centre_y * out_pixels + pixel)
                        sums = add_scaled(sums, grad, masks[at])
                        grad_masks[at] += lane_sum(dot(grad, feature))
            slot = slot + 1 if slot + 1 < s.window else 0
        store_block(row, x * _BLOCK, sums)


@kernel
def _differentiate(
    queue: Array,
    grad_features: FeatureMaps,
    grad_masks: Array,
    grad_output: FeatureMaps,
    features: FeatureMaps,
    masks: Array,
    s: Sizes,
) -> None:
    radius, out_pixels = s.window // 2, s.width * s.scale * s.scale
    ring, row = scratch(masks, s.window * out_pixels * _BLOCK), scratch(masks, s.width * _BLOCK)
    task = take(queue)
    while task < s.images * s.groups * s.bands:
        image, group, top, bottom = _band(s, task)
        at = task // s.bands * s.window * s.window * s.height * out_pixels
        for first in range(group * s.group_channels, (group + 1) * s.group_channels, _BLOCK):
            channels = (first, min(first + _BLOCK, (group + 1) * s.group_channels))
            is_partial = channels[1] - first < _BLOCK  # Then the unused lanes must add nothing to the sums.
            if is_partial:
                clear(ring)
            for y in range(top - 2 * radius, bottom):
                entering = y + radius
                if 0 <= entering < s.height:
                    line = Matrix(ring, entering % s.window * out_pixels * _BLOCK, _BLOCK)
                    pixels = (entering * out_pixels, (entering + 1) * out_pixels)
                    read_rows(line, grad_output, image, pixels, channels)
                if y >= top:
                    if is_partial:
                        clear(row)
                    pixels = (y * s.width, (y + 1) * s.width)
                    read_rows(Matrix(row, 0, _BLOCK), features, image, pixels, channels)
                    _differentiate_row(row, ring, masks[at:], grad_masks[at:], s, y)
                    write_rows(Matrix(row, 0, _BLOCK), grad_features, image, pixels, channels)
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
    inputs = feature_maps(features), flat(masks.to(summed_dtype(features)))
    run_tasks(_reassemble, threads, feature_maps(output), *inputs, sizes)
    return output


@carafe.backward(deterministic=True)
def carafe_backward(
    grad_output: Tensor, features: Tensor, masks: Tensor, *options: int
) -> tuple[Tensor, Tensor]:
    threads, sizes = _plan(features, *options)
    grad_features = memory.empty(features.shape, features.dtype, is_channels_last(features))
    grad_masks = memory.empty(masks.shape, summed_dtype(features)).zero_()
    inputs = feature_maps(features), flat(masks.to(grad_masks.dtype))
    grads = feature_maps(grad_features), flat(grad_masks), feature_maps(grad_output)
    run_tasks(_differentiate, threads, *grads, *inputs, sizes)
    return grad_features, grad_masks.to(masks.dtype)
