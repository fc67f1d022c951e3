"""Average pooling of upright RoIs, with or without offsets: RoIAlign and DeformRoIPool."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from mmops.backends.cpu._pooling import binwise, launch
from mmops.backends.cpu._pooling import taps as _taps
from mmops.backends.cpu._pooling.bins import Pooling, X, Y, axis_weights, bin_axis, max_taps, roi_axis
from mmops.backends.cpu._pooling.binwise import bins_in_tile, next_bin
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import Array, flat
from mmops.backends.cpu._runtime.scratch import clear, indices, scratch
from mmops.backends.cpu._runtime.threads import run_tasks, take
from mmops.backends.cpu._simd.rows import layout_of, read_rows
from mmops.backends.cpu._simd.vectors import LANES, lane_sum, load, whole_vectors


def forward(input: Tensor, rois: Tensor, offset: Tensor | None, fields: Any) -> Tensor:
    regions = _regions(rois, offset)
    return launch.pool(_pool, input, *regions, regions, fields)


def input_gradient(
    grad_output: Tensor, input: Tensor, rois: Tensor, offset: Tensor | None, fields: Any
) -> Tensor:
    regions = _regions(rois, offset)
    return launch.spread(_spread, grad_output, input, regions[0], regions, fields)


def offset_gradient(grad_output: Tensor, input: Tensor, rois: Tensor, offset: Tensor, fields: Any) -> Tensor:
    regions = _regions(rois, offset)
    rows, order = launch.reached_rows(input, *regions, fields), launch.nearby_order(regions[0], fields)
    gradient = memory.empty(offset.shape, rois.dtype)
    arrays = flat(gradient), flat(grad_output), layout_of(grad_output), rows, regions
    run_tasks(_slopes, launch.threads_for(grad_output), *arrays, fields, order=order)
    return gradient.to(offset.dtype)


def _regions(rois: Tensor, offset: Tensor | None) -> tuple[Array, Array]:
    boxes = flat(rois)
    return boxes, boxes[:0] if offset is None else flat(offset).astype(boxes.dtype, copy=False)


@step
def _room(call: Pooling) -> tuple[int, int]:
    """There is a slot for the taps along a bin's rows, then one for each column of bins."""
    return (1 + call.bins_x) * max_taps(call), 1 + call.bins_x


@step
def _frame(regions: Any, roi: int, call: Pooling) -> tuple[Any, ...]:
    rois, offset = regions
    return offset, roi, roi_axis(rois, roi, Y, call), roi_axis(rois, roi, X, call)


@step
def _weigh_bin(taps: Any, slopes: Any, maps: Any, frame: Any, bin: Any, call: Pooling) -> tuple[int, ...]:
    """Fill in a bin's taps, and return their spans. With no offsets, the slots of earlier bins are reused."""
    (offsets, weights, counts), (row, column) = taps, bin
    offset, roi, (down, reach_y), (across, reach_x) = frame
    bins, moved, zero = call.bins_y * call.bins_x, len(offset) > 0, offset.dtype.type(0)
    moves, slot = 2 * roi * bins + row * call.bins_x + column, 1 if moved else 1 + column
    at = slot * max_taps(call)
    if moved or column == 0:
        axis = bin_axis(down, row, reach_y * offset[moves + Y * bins] if moved else zero, offset)
        counts[0] = axis_weights(offsets, weights, slopes, 0, axis, call.height, maps[2], call.ratio, offset)
    if moved or row == 0:
        axis = bin_axis(across, column, reach_x * offset[moves + X * bins] if moved else zero, offset)
        counts[slot] = axis_weights(
            offsets, weights, slopes, at, axis, call.width, maps[3], call.ratio, offset
        )
    return 0, -1 if counts[slot] < 0 else counts[0], at, at + counts[slot]


_pool, _spread = binwise.averaging_kernels(_room, _frame, _weigh_bin)


@kernel
def _slopes(
    queue: Array, gradient: Array, upstream: Array, layout: Any, rows: Array, regions: Any, fields: Any
) -> None:
    call = Pooling(*fields)
    channels, bins, stride = call.channels, call.bins_y * call.bins_x, whole_vectors(call.channels)
    in_tile, pitch, length = bins_in_tile(stride, layout[2]), call.width * channels, 2 * max_taps(call)
    tile, totals = scratch(rows, in_tile * stride), scratch(rows, 2 * LANES)
    offsets, weights, slopes, counts = (
        indices(length),
        scratch(rows, length),
        scratch(rows, length),
        indices(2),
    )
    roi = take(queue)
    while 5 * roi < len(regions[0]):
        frame, origin = _frame(regions, roi, call), int(regions[0][5 * roi]) * call.height * pitch
        bin, first, last = (0, 0), 0, 0
        for number in range(bins):
            if number == last:
                first, last = number, min(number + in_tile, bins)
                read_rows(tile, (0, stride), upstream, layout, roi, (first, last), (0, channels))
            taps, at = (offsets, weights, counts), (number - first) * stride
            spans = _weigh_bin(taps, slopes, (rows, origin, pitch, channels), frame, bin, call)
            clear(totals)
            _taps.add_slopes(channels, (totals, tile, at, rows, origin, offsets, weights, slopes, spans))
            by_y, by_x = lane_sum(load(totals, 0)), lane_sum(load(totals, LANES))
            gradient[(2 * roi + Y) * bins + number] = by_y * frame[2][1] if by_y != 0 else 0
            gradient[(2 * roi + X) * bins + number] = by_x * frame[3][1] if by_x != 0 else 0
            bin = next_bin(bin, call)
        roi = take(queue)
