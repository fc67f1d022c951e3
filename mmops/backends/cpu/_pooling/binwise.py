"""Building a pooling op's two kernels from what it does with one bin.

An op brings these steps:

- `room(call)`: the lengths of `taps`, its working memory: that of an integer and a float array, and that of
  a second integer array.
- `frame_of(regions, roi, call)`: whatever the bins of an RoI share.
- `pool_bin(tile, at, maps, count, taps, frame, bin, call)`: put `count` channels at `tile[at]`.
- `spread_bin(tile, at, sums, maps, count, taps, frame, bin, call)`: add the gradient there to `sums`. It
  may overwrite that gradient.

`bin` is a row and a column. `maps` and `sums` are an array, where pixel 0, 0 lies in it, and the distances
between rows and between pixels.
"""

from __future__ import annotations

from typing import Any

from mmops.backends.cpu._pooling import taps as _taps
from mmops.backends.cpu._pooling.bins import Pooling
from mmops.backends.cpu._pooling.launch import CHANNELS_PER_TASK
from mmops.backends.cpu._pooling.staging import window_of
from mmops.backends.cpu._runtime.jit import kernel_around, step
from mmops.backends.cpu._runtime.memory import Array
from mmops.backends.cpu._runtime.scratch import alike, clear, indices, scratch
from mmops.backends.cpu._runtime.threads import take, thread_number
from mmops.backends.cpu._simd.lanes import prefetch
from mmops.backends.cpu._simd.rows import read_rows, write_rows
from mmops.backends.cpu._simd.vectors import LANES, is_nan, where, whole_vectors


@step
def bins_in_tile(stride: int, channels_last: bool) -> int:
    """Bins go to and from NCHW a tile at a time. A 7x7 RoI in one tile fills whole cache lines."""
    return 1 if channels_last else 4 * LANES if stride <= 512 else LANES


@step
def next_bin(bin: tuple[int, int], call: Pooling) -> tuple[int, int]:
    """Counting is far quicker than dividing."""
    return (bin[0], bin[1] + 1) if bin[1] + 1 < call.bins_x else (bin[0] + 1, 0)


@step
def prefetch_bin(pooled: Array, roi: int, number: int, call: Pooling) -> None:
    """Fetch a bin's share of an RoI's memory, so that moving a whole tile does not wait for it."""
    at = (roi * call.bins_y * call.bins_x + number) * call.channels
    for line in range(at, at + call.channels, LANES):
        prefetch(pooled, line)


@step
def room_for_maxima(call: Pooling) -> tuple[int, int]:
    """The `room` of an op that takes maxima: its backward finds those of a task's channels again."""
    return CHANNELS_PER_TASK, 1


@step
def larger(values: Any, largest: Any) -> Any:
    """As in torch, a NaN is the largest."""
    return where((values > largest) | is_nan(values), values, largest)


def pooling_kernel(room: Any, frame_of: Any, pool_bin: Any) -> Any:
    """Return a kernel for `launch.pool`."""

    def pool(
        queue: Array,
        pooled: Array,
        channels_last: bool,
        input: Array,
        is_planar: bool,
        boxes: Array,
        offset: Array,
        regions: Any,
        fields: Any,
    ) -> None:
        call = Pooling(*fields)
        channels, bins, area = call.channels, call.bins_y * call.bins_x, call.height * call.width
        stride, lengths = whole_vectors(channels), room(call)
        in_tile = bins_in_tile(stride, channels_last)
        tile = scratch(input, min(in_tile, bins) * stride)
        taps = indices(lengths[0]), scratch(input, lengths[0]), indices(lengths[1])
        roi = take(queue)
        while 5 * roi < len(boxes):
            image = int(boxes[5 * roi])
            rows, origin, pitch = input, image * area * channels, call.width * channels
            if is_planar:
                (top, bottom), (left, right) = window_of(boxes, offset, roi, call)
                pitch = (right - left) * channels
                rows, origin = alike(input, (bottom - top) * pitch), -top * pitch - left * channels
                for y in range(top, bottom):
                    line, layout = (y * call.width + left, y * call.width + right), (channels, area, False)
                    read_rows(rows, ((y - top) * pitch, channels), input, layout, image, line, (0, channels))
            frame, bin, first = frame_of(regions, roi, call), (0, 0), 0
            for number in range(bins):
                prefetch_bin(pooled, roi, number + channels_last, call)
                maps = rows, origin, pitch, channels
                pool_bin(tile, (number - first) * stride, maps, channels, taps, frame, bin, call)
                bin, last = next_bin(bin, call), number + 1
                if last == min(first + in_tile, bins):
                    layout = channels, bins, channels_last
                    write_rows(tile, (0, stride), pooled, layout, roi, (first, last), (0, channels))
                    first = last
            roi = take(queue)

    return kernel_around(frame_of, pool)


def spreading_kernel(room: Any, frame_of: Any, spread_bin: Any) -> Any:
    """Return a kernel for `launch.spread`."""

    def spread(
        queue: Array,
        all_sums: Array,
        block: int,
        gradient: Array,
        layout: Any,
        upstream: Array,
        upstream_layout: Any,
        rows: Array,
        order: Array,
        boxes: Array,
        regions: Any,
        fields: Any,
    ) -> None:
        call = Pooling(*fields)
        bins, area, blocks = call.bins_y * call.bins_x, call.height * call.width, -(-call.channels // block)
        own = thread_number(queue) * area * block
        sums = all_sums[own : own + area * block]
        in_tile, lengths = bins_in_tile(block, upstream_layout[2]), room(call)
        tile = scratch(sums, in_tile * block)
        taps = indices(lengths[0]), scratch(sums, lengths[0]), indices(lengths[1])
        target = sums, 0, call.width * block, block
        clear(tile)
        task = take(queue)
        while task < call.images * blocks:
            image, channel = task // blocks, task % blocks * block
            count = min(block, call.channels - channel)
            maps = rows, image * area * call.channels + channel, call.width * call.channels, call.channels
            channels = channel, channel + count
            clear(sums)
            for roi in order:
                if int(boxes[5 * roi]) != image:
                    continue
                frame, bin, first, last = frame_of(regions, roi, call), (0, 0), 0, 0
                for number in range(bins):
                    if number == last:
                        first, last = number, min(number + in_tile, bins)
                        read_rows(tile, (0, block), upstream, upstream_layout, roi, (first, last), channels)
                    spread_bin(tile, (number - first) * block, target, maps, count, taps, frame, bin, call)
                    bin = next_bin(bin, call)
            write_rows(sums, (0, block), gradient, layout, image, (0, area), channels)
            task = take(queue)

    return kernel_around(frame_of, spread)


def averaging_kernels(room: Any, frame_of: Any, weigh_bin: Any) -> tuple[Any, Any]:
    """Return both kernels, where `weigh_bin(taps, None, maps, frame, bin, call)` gives spans for `taps`."""

    @step
    def pool_bin(
        tile: Array, at: int, maps: Any, count: int, taps: Any, frame: Any, bin: Any, call: Pooling
    ) -> None:
        spans = weigh_bin(taps, None, maps, frame, bin, call)
        _taps.accumulate(count, (tile, at, maps[0], maps[1], taps[0], taps[1], spans))

    @step
    def spread_bin(
        tile: Array, at: int, sums: Any, maps: Any, count: int, taps: Any, frame: Any, bin: Any, call: Pooling
    ) -> None:
        spans = weigh_bin(taps, None, sums, frame, bin, call)
        _taps.spread(count, (tile, at, sums[0], taps[0], taps[1], spans))

    return pooling_kernel(room, frame_of, pool_bin), spreading_kernel(room, frame_of, spread_bin)
