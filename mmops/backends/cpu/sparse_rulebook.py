"""Neighbour lists from sorted keys: two lists are walked side by side, once for each line of taps.

The coarse side, which is the output unless the layer is transposed, gives the anchors: the keys on the fine
grid from which taps are counted. Memory follows the sites, and every read is sequential.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmops._sites import check_sites
from mmops.backends.cpu import backend
from mmops.backends.cpu._boxes.sorting import sort_by
from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import Array, flat
from mmops.backends.cpu._runtime.threads import run_tasks, take, thread_count
from mmops.backends.cpu._sparse.keys import (
    Axis,
    Fields,
    fields_for,
    is_rising,
    pack,
    reach_along,
    scaled,
    unpack,
)
from mmops.backends.cpu._sparse.memory import empty

_ANCHORS_PER_TASK = 2048
_WORK_PER_SEARCH = 100  # In multiply-adds.


class Side(NamedTuple):
    """The sites of one grid: sorted keys, the row of each, and the `(taps, rows)` table to fill."""

    keys: Array
    rows: Array
    table: Array


class Lines(NamedTuple):
    """The taps, in lines along the last axis, whose sites are neighbours in a sorted list.

    If `mirrored`, the two sides are one, and each of the first `taps` also fills the tap opposite.
    """

    offsets: Array
    length: int
    dilation: int
    taps: int
    mirrored: bool


@step
def _first_at_least(keys: Array, wanted: int) -> int:
    low, high = 0, len(keys)
    while low < high:
        middle = (low + high) >> 1
        if keys[middle] < wanted:
            low = middle + 1
        else:
            high = middle
    return low


@step
def _link_line(coarse: Side, fine: Side, lines: Lines, line: int, first: int, end: int) -> None:
    anchors, keys, offset, first_tap = coarse.keys, fine.keys, lines.offsets[line], line * lines.length
    span = (min(lines.length, lines.taps - first_tap) - 1) * lines.dilation
    place = _first_at_least(keys, anchors[first] + offset)
    for anchor in range(first, end):
        start = anchors[np.uintp(anchor)] + offset
        while place < len(keys) and keys[np.uintp(place)] < start:
            place += 1
        at = place
        while at < len(keys) and keys[np.uintp(at)] <= start + span:
            distance = keys[np.uintp(at)] - start
            steps = distance if lines.dilation == 1 else distance // lines.dilation
            if steps * lines.dilation == distance:
                tap, coarse_row, fine_row = (
                    first_tap + steps,
                    coarse.rows[np.uintp(anchor)],
                    fine.rows[np.uintp(at)],
                )
                fine_tap = 2 * (lines.taps - 1) - tap if lines.mirrored else tap
                coarse.table[np.uintp(tap * len(anchors) + coarse_row)] = fine_row
                fine.table[np.uintp(fine_tap * len(keys) + fine_row)] = coarse_row
            at += 1


@kernel
def _link(queue: Array, coarse: Side, fine: Side, lines: Lines) -> None:
    """A tap links each site at most once, so no two tasks write one entry."""
    count, runs = len(coarse.keys), (len(coarse.keys) + _ANCHORS_PER_TASK - 1) // _ANCHORS_PER_TASK
    task = take(queue)
    while task < runs * len(lines.offsets):
        first = task % runs * _ANCHORS_PER_TASK
        _link_line(coarse, fine, lines, task // runs, first, min(first + _ANCHORS_PER_TASK, count))
        task = take(queue)


def _sorted_keys(indices: Tensor, batch_size: int, shape: list[int], fields: Fields) -> tuple[Array, Array]:
    """Return the sites' keys in order, and the row of each. A bad site raises."""
    sites = indices if indices.dtype == torch.int32 else indices.clamp(-1, 2**31 - 1).int()
    keys, rows = np.empty(len(sites), np.int64), np.arange(len(sites), dtype=np.int64)
    is_valid = pack(keys, flat(sites), fields, np.array([batch_size, *shape], np.int64))
    if is_valid and not is_rising(keys):
        sort_by(rows, keys)
        keys = keys[rows]
        is_valid = is_rising(keys)
    if not is_valid:
        check_sites(indices, batch_size, shape)
    return keys, rows


def _lines(axes: list[Axis], mirrored: bool) -> Lines:
    *outer, last = axes
    moves = [[(tap * a.dilation - a.padding) << a.shift for tap in range(a.kernel_size)] for a in outer]
    offsets = [sum(each) - last.padding for each in itertools.product(*moves)]
    taps = len(offsets) * last.kernel_size
    if mirrored:
        offsets, taps = offsets[: len(offsets) // 2 + 1], taps // 2 + 1
    return Lines(np.array(offsets, np.int64), last.kernel_size, last.dilation, taps, mirrored)


def _no_links(taps: int, rows: int) -> Tensor:
    return empty((taps, rows), torch.int32).fill_(-1)


@backend.kernel("sparse_rulebook")
def sparse_rulebook(
    indices: Tensor,
    batch_size: int,
    in_shape: list[int],
    out_shape: list[int],
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    kind: str,
) -> tuple[Tensor, Tensor, Tensor]:
    taps, transposed = math.prod(kernel_size), kind == "transposed"
    sizes = [max(one, other) + 2 * pad for one, other, pad in zip(in_shape, out_shape, padding, strict=True)]
    fields = fields_for([batch_size, *sizes])
    columns = fields.shifts[1:].tolist(), fields.masks[1:].tolist(), out_shape, kernel_size, stride, padding
    axes = [Axis(*options, transposed) for options in zip(*columns, dilation, strict=True)]  # type: ignore[call-arg]
    in_keys, in_rows = out_keys, out_rows = _sorted_keys(indices, batch_size, in_shape, fields)
    if kind == "submanifold":
        out_sites = indices.to(torch.int32, copy=True)
    else:
        for axis in reversed(axes):
            out_keys = reach_along(out_keys, axis)
        out_rows = np.arange(len(out_keys), dtype=np.int64)
        out_sites = empty((len(out_keys), indices.shape[1]), torch.int32)
        unpack(flat(out_sites), out_keys, fields)

    mirrored = kind == "submanifold" and taps % 2 == 1
    sources = _no_links(taps, len(out_keys))
    targets = sources if mirrored else _no_links(taps, len(in_keys))
    outputs, inputs = Side(out_keys, out_rows, flat(sources)), Side(in_keys, in_rows, flat(targets))
    coarse, fine = (inputs, outputs) if transposed else (outputs, inputs)
    if max(stride) > 1:
        coarse = coarse._replace(keys=scaled(coarse.keys, fields, np.array([1, *stride], np.int64)))
    lines = _lines(axes, mirrored)
    run_tasks(
        _link, thread_count(len(coarse.keys) * len(lines.offsets) * _WORK_PER_SEARCH), coarse, fine, lines
    )
    if mirrored:
        opposite = torch.arange(taps - 1, -1, -1, device=sources.device)
        targets = torch.index_select(sources, 0, opposite, out=empty(sources.shape, torch.int32))
    return out_sites, sources, targets
