"""The taps of many upright RoIs, worked out once for all channels.

RoIs are numbered by their place in `order`. Each has a list of taps for every row and every column of its
bins or, with offsets, two for every bin.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np
import torch

from mmops.backends.cpu._pooling.bins import Bin, Pooling, X, Y, bin_axis, next_bin, roi_axis
from mmops.backends.cpu._pooling.taps import Taps
from mmops.backends.cpu._pooling.templates import Workspace
from mmops.backends.cpu._pooling.upright_average import axis_taps, most_taps
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import Array, flat
from mmops.backends.cpu._runtime.threads import run_parts, thread_count

_WORK_PER_TAP = 200


class TapTable(NamedTuple):
    offsets: Array
    weights: Array
    lists: Array  # Where each list starts, and its length, which is -1 if it is NaN.
    reach: Array  # The least and the greatest offset of each RoI's rows.
    is_moved: bool


def runs_of(keys: Array) -> list[slice]:
    """Return the runs of equal keys."""
    bounds = [0, *(np.flatnonzero(keys[1:] != keys[:-1]) + 1).tolist(), len(keys)]
    return [slice(*pair) for pair in itertools.pairwise(bounds)]


@step
def _lists_per_roi(is_moved: bool, call: Pooling) -> int:
    return 2 * call.bins_y * call.bins_x if is_moved else call.bins_y + call.bins_x


@step
def listed_taps(table: TapTable, number: int, bin: Bin, call: Pooling) -> Taps:
    """Return the taps of one bin of the RoI at `number`."""
    offsets, weights, lists, _, is_moved = table
    first = number * _lists_per_roi(is_moved, call)
    y = first + (2 * (bin.row * call.bins_x + bin.column) if is_moved else bin.row)
    x = y + 1 if is_moved else first + call.bins_y + bin.column
    first_y, count_y = lists[np.uintp(2 * y)], lists[np.uintp(2 * y + 1)]
    first_x, count_x = lists[np.uintp(2 * x)], lists[np.uintp(2 * x + 1)]
    end_y = first_y + count_y if min(count_y, count_x) >= 0 else -1
    return Taps(offsets, weights, first_y, end_y, first_x, first_x + count_x)


@kernel
def measure(room: Array, order: Array, rois: Array, is_moved: bool, call: Pooling) -> float:
    """Put in `room` how many taps each RoI can have. Return about how many pixels they read, with repeats."""
    pixels = 0.0
    for number in range(len(order)):
        (y, _), (x, _) = roi_axis(rois, order[number], Y, call), roi_axis(rois, order[number], X, call)
        down, across = int(min(most_taps(call), 2 * y.samples)), int(min(most_taps(call), 2 * x.samples))
        rows, columns = down * call.bins_y, across * call.bins_x
        room[number] = rows * call.bins_x + columns * call.bins_y if is_moved else rows + columns
        height, width = abs(y.size) * call.bins_y + 2, abs(x.size) * call.bins_x + 2
        pixels += min(call.height, height) * min(call.width, width)
    return pixels


def list_taps(
    order: Array,
    room: Array,
    rois: Array,
    offset: Array,
    pixel_stride: int,
    dtype: torch.dtype,
    call: Pooling,
) -> TapTable:
    """Return the taps, with weights of `dtype`, in an image that has `pixel_stride` channels."""
    ends, is_moved = np.cumsum(room), len(offset) > 0
    total, lists = int(ends[-1]), len(order) * _lists_per_roi.python(is_moved, call)
    table = TapTable(
        flat(memory.empty([total], torch.int64)),
        flat(memory.empty([total], dtype)),
        flat(memory.empty([2 * lists], torch.int64)),
        np.empty(2 * len(order), np.int64),
        is_moved,
    )
    args = table, ends - room, order, rois, offset, pixel_stride, call
    run_parts(_list_taps, thread_count(_WORK_PER_TAP * total), len(order), *args)
    return table


@kernel
def _list_taps(
    begin: int,
    end: int,
    table: TapTable,
    starts: Array,
    order: Array,
    rois: Array,
    offset: Array,
    pixel_stride: int,
    call: Pooling,
) -> None:
    offsets, weights, lists, reach, is_moved = table
    work, bins, zero = Workspace(offsets, weights, lists), call.bins_y * call.bins_x, rois.dtype.type(0)
    row_stride = call.width * pixel_stride
    for number in range(begin, end):
        roi, at, entry = order[number], starts[number], 2 * number * _lists_per_roi(is_moved, call)
        (y, unit_y), (x, unit_x) = roi_axis(rois, roi, Y, call), roi_axis(rois, roi, X, call)
        least, greatest, bin = call.height * row_stride, -1, Bin(0, 0)
        for index in range(_lists_per_roi(is_moved, call)):
            is_y = index % 2 == 0 if is_moved else index < call.bins_y
            if is_y:
                shift = unit_y * offset[(2 * roi + Y) * bins + (index >> 1)] if is_moved else zero
                axis = bin_axis(y, bin.row if is_moved else index, shift, rois)
            else:
                shift = unit_x * offset[(2 * roi + X) * bins + (index >> 1)] if is_moved else zero
                axis = bin_axis(x, bin.column if is_moved else index - call.bins_y, shift, rois)
                bin = next_bin(bin, call)
            length, stride = (call.height, row_stride) if is_y else (call.width, pixel_stride)
            count = axis_taps(work, None, at, axis, length, stride, call.ratio, rois)
            lists[entry + 2 * index], lists[entry + 2 * index + 1] = at, count
            if is_y and count > 0:  # Pairs of taps ascend, or in an inverted RoI descend.
                least = min(least, offsets[at], offsets[at + count - 2])
                greatest = max(greatest, offsets[at + 1], offsets[at + count - 1])
            at += max(count, 0)
        reach[2 * number], reach[2 * number + 1] = least, greatest
