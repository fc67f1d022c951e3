"""Pooling many upright RoIs from NHWC maps, a strip at a time. A strip is one RoI's row of bins.

The strips of all RoIs go in the order of the map, so each finds most of its pixels in the cache.
"""

from __future__ import annotations

import numpy as np
from torch import Tensor

from mmops.backends.cpu._pooling import launch
from mmops.backends.cpu._pooling.bins import Bin, Pooling
from mmops.backends.cpu._pooling.tap_table import TapTable, listed_taps
from mmops.backends.cpu._pooling.taps import gather
from mmops.backends.cpu._runtime.jit import kernel
from mmops.backends.cpu._runtime.memory import Array, flat
from mmops.backends.cpu._runtime.scratch import alike
from mmops.backends.cpu._runtime.threads import run_tasks, take
from mmops.backends.cpu._simd import whole_vectors
from mmops.backends.cpu._simd.streaming import copy_out, finish_streaming, is_worth_streaming

_BAND_ROWS = 4
_STRIPS_PER_TASK = 64


def pool_strips(
    pooled: Tensor, input: Tensor, boxes: Array, order: Array, table: TapTable, call: Pooling
) -> None:
    arrays = flat(pooled), flat(input), boxes, order, _strips_in_order(boxes.reshape(-1, 5)[order], call)
    run_tasks(
        _pool_strips, launch.threads_for(pooled, order), *arrays, table, is_worth_streaming(pooled), call
    )


def _strips_in_order(boxes: Array, call: Pooling) -> Array:
    """Order strips by image, band of rows and x. Keys of 16 bits sort quickest, and may wrap round."""
    by_x, rows = np.argsort(boxes[:, 1]), np.arange(call.bins_y)
    image, _, y1, _, y2 = boxes[by_x].T[..., None]
    with np.errstate(all="ignore"):
        y = image * call.height + (y1 + (y2 - y1) / call.bins_y * rows) * call.scale
        bands = (y / _BAND_ROWS).astype(np.int64).astype(np.uint16)
    return (by_x[:, None] * call.bins_y + rows).ravel()[np.argsort(bands.ravel(), kind="stable")]


@kernel
def _pool_strips(
    queue: Array,
    pooled: Array,
    input: Array,
    boxes: Array,
    order: Array,
    strips: Array,
    table: TapTable,
    streams: bool,
    call: Pooling,
) -> None:
    channels = call.channels
    result = alike(input, whole_vectors(channels))
    first = take(queue) * _STRIPS_PER_TASK
    while first < len(strips):
        for strip in strips[first : first + _STRIPS_PER_TASK]:
            number, row = strip // call.bins_y, strip % call.bins_y
            origin = int(boxes[5 * order[number]]) * call.height * call.width * channels
            start = (order[number] * call.bins_y + row) * call.bins_x
            for column in range(call.bins_x):
                gather(
                    channels, (result, 0, input, origin, listed_taps(table, number, Bin(row, column), call))
                )
                copy_out(pooled, (start + column) * channels, result, channels, streams)
        first = take(queue) * _STRIPS_PER_TASK
    finish_streaming()
