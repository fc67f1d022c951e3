"""Building a pooling op's two kernels from what it does with one bin."""

from __future__ import annotations

from typing import Any

from mmops.backends.cpu._bins import Pooling
from mmops.backends.cpu._jit import kernel_around
from mmops.backends.cpu._memory import Array
from mmops.backends.cpu._scratch import clear, scratch
from mmops.backends.cpu._simd import LANES
from mmops.backends.cpu._staging import read_rows, write_rows
from mmops.backends.cpu._threads import take


def pooling_kernel(pool_bin: Any) -> Any:
    """Return a kernel for `_pooling.pool`, which takes the input's pixel rows, the RoIs and the call.

    `pool_bin(tile, at, rows, rois, roi, bin, channels, call)` puts a range of channels at `tile[at]`.
    """

    def pool(queue: Array, pooled: Array, layout: Any, rows: Array, rois: Array, fields: Any) -> None:
        call = Pooling(*fields)
        channels, bins, stride = (
            (0, call.channels),
            call.bins_y * call.bins_x,
            -(-call.channels // LANES) * LANES,
        )
        tile = scratch(rows, LANES * stride)
        roi = take(queue)
        while 5 * roi < len(rois):
            for first in range(0, bins, LANES):
                last = min(first + LANES, bins)
                for bin in range(first, last):
                    pool_bin(tile, (bin - first) * stride, rows, rois, roi, bin, channels, call)
                write_rows(tile, stride, pooled, layout, roi, (first, last), channels)
            roi = take(queue)

    return kernel_around(pool_bin, pool)


def spreading_kernel(spread_bin: Any) -> Any:
    """Return a kernel for `_pooling.spread`, which takes the same.

    `spread_bin(sums, tile, at, spare, rows, rois, roi, bin, channels, call)` adds the gradient in `tile`
    to `sums`, whose rows are as long as `spare`. It may overwrite both `spare` and that gradient.
    """

    def spread(
        queue: Array,
        sums: Array,
        block: int,
        gradient: Array,
        layout: Any,
        upstream: Array,
        upstream_layout: Any,
        rows: Array,
        rois: Array,
        fields: Any,
    ) -> None:
        call = Pooling(*fields)
        bins, blocks = call.bins_y * call.bins_x, -(-call.channels // block)
        tile, spare = scratch(sums, LANES * block), scratch(sums, block)
        clear(tile)
        task = take(queue)
        while task < call.images * blocks:
            image, channel = task // blocks, task % blocks * block
            channels = channel, min(channel + block, call.channels)
            clear(sums)
            for roi in range(len(rois) // 5):
                for first in range(0, bins if int(rois[5 * roi]) == image else 0, LANES):
                    last = min(first + LANES, bins)
                    read_rows(tile, block, upstream, upstream_layout, roi, (first, last), channels)
                    for bin in range(first, last):
                        spread_bin(
                            sums, tile, (bin - first) * block, spare, rows, rois, roi, bin, channels, call
                        )
            write_rows(sums, block, gradient, layout, image, (0, call.height * call.width), channels)
            task = take(queue)

    return kernel_around(spread_bin, spread)
