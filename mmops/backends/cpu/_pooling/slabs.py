"""Pooling many upright RoIs from NCHW maps, a slab of a few channels at a time.

A task takes one slab through all RoIs of an image, and copies its rows to NHWC just before they are read. So
the copy stays in the caches, and an RoI finds there most of what it shares with the last.
"""

from __future__ import annotations

import itertools

import numpy as np
from torch import Tensor

from mmops.backends.cpu._pooling import launch
from mmops.backends.cpu._pooling.bins import Bin, Pooling, next_bin
from mmops.backends.cpu._pooling.tap_table import TapTable, listed_taps, runs_of
from mmops.backends.cpu._pooling.taps import gather
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import kernel
from mmops.backends.cpu._runtime.memory import Array, flat
from mmops.backends.cpu._runtime.scratch import alike, scratch
from mmops.backends.cpu._runtime.threads import run_tasks, take, thread_number
from mmops.backends.cpu._simd import LANES
from mmops.backends.cpu._simd.feature_maps import PIXELS_PER_RUN, FeatureMaps, read_rows, write_rows
from mmops.backends.cpu._simd.matrix import Matrix
from mmops.backends.cpu._simd.streaming import copy_out, finish_streaming, is_worth_streaming

SLAB = 4 * LANES  # Channels.


def pool_slabs(
    pooled: Tensor, input: Tensor, boxes: Array, order: Array, table: TapTable, call: Pooling
) -> None:
    """`order` is spatial. Where there are more threads than slabs, an image's RoIs are cut into runs."""
    images = boxes[5 * order].astype(np.int64)
    threads, by_image = launch.threads_for(pooled, order), runs_of(images)
    cuts = -(-threads // (len(by_image) * -(-call.channels // SLAB)))
    runs = []
    for each in by_image:
        bounds = [each.start + (each.stop - each.start) * cut // cuts for cut in range(cuts + 1)]
        runs += [(images[each.start], *pair) for pair in itertools.pairwise(bounds)]
    copies = memory.empty([threads * call.height * call.width * SLAB], memory.summed_dtype(input))
    arrays = flat(pooled), flat(input), flat(copies), np.array(runs, np.int64).ravel(), order
    run_tasks(_pool_slabs, threads, *arrays, table, is_worth_streaming(pooled), call)


@kernel
def _pool_slabs(
    queue: Array,
    pooled: Array,
    input: Array,
    copies: Array,
    runs: Array,
    order: Array,
    table: TapTable,
    streams: bool,
    call: Pooling,
) -> None:
    """A task is one slab and one of the `runs`, which are flat rows of an image and a range of `order`."""
    bins, area, slabs = call.bins_y * call.bins_x, call.height * call.width, -(-call.channels // SLAB)
    planes, origin = FeatureMaps(input, call.channels, area, False), thread_number(queue) * area * SLAB
    tile, result = scratch(input, bins * SLAB), alike(input, bins * SLAB)
    task = take(queue)
    while 3 * task < len(runs) * slabs:
        run, channel = 3 * (task // slabs), task % slabs * SLAB
        image, first, end = runs[run], runs[run + 1], runs[run + 2]
        count, copied = min(SLAB, call.channels - channel), area
        for number in range(first, end):
            copied = min(copied, table.reach[2 * number] // (SLAB * LANES) * LANES)
        for number in range(first, end):
            while copied < min(table.reach[2 * number + 1] // SLAB + call.width, area):
                pixels = copied, min(copied + 2 * PIXELS_PER_RUN, area)
                rows = Matrix(copies, origin + copied * SLAB, SLAB)
                read_rows(rows, planes, image, pixels, (channel, channel + count))
                copied = pixels[1]
            bin = Bin(0, 0)
            for at in range(0, bins * SLAB, SLAB):
                gather(count, (tile, at, copies, origin, listed_taps(table, number, bin, call)))
                bin = next_bin(bin, call)
            write_rows(
                Matrix(tile, 0, SLAB), FeatureMaps(result, count, bins, False), 0, (0, bins), (0, count)
            )
            copy_out(pooled, (order[number] * call.channels + channel) * bins, result, count * bins, streams)
        task = take(queue)
    finish_streaming()
