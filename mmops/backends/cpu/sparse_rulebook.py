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
from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import Array, empty, flat
from mmops.backends.cpu._runtime.scratch import alike
from mmops.backends.cpu._runtime.threads import run_tasks, take, thread_count
from mmops.backends.cpu._sparse.keys import Axis, fields_for, reach_along, scaled, sorted_keys, unpack

_BATCH = 1024
# They end the keys that are searched, so that a walk may look ahead.
_STOPS, _STOP = 4, 1 << 62
_WORK_PER_SEARCH = 100  # In multiply-adds.


class Side(NamedTuple):
    """The sites of one grid: sorted keys, the row of each, and the `(taps, rows)` table to fill."""

    keys: Array
    rows: Array
    table: Array


class Lines(NamedTuple):
    """The taps, in lines along the last axis, whose sites are neighbours in a sorted list.

    If `mirrored`, both sides have the same sites, and `taps` counts those before the centre. Each also fills
    the tap opposite.
    """

    offsets: Array
    length: int
    dilation: int
    taps: int
    mirrored: bool


class _Hits(NamedTuple):
    """Anchors, and the place among the fine keys of a site on each one's line."""

    anchors: Array
    places: Array


@step
def _advance(keys: Array, place: int, wanted: int) -> int:
    """Return the place of the first key that is at least `wanted`. Up to three steps take no branch."""
    while keys[np.uintp(place + 3)] < wanted:
        place += 4
    ahead = keys[np.uintp(place)], keys[np.uintp(place + 1)], keys[np.uintp(place + 2)]
    return place - (ahead[0] - wanted >> 63) - (ahead[1] - wanted >> 63) - (ahead[2] - wanted >> 63)


@step
def _note(hits: _Hits, count: int, anchor: int, place: int, is_hit: bool) -> int:
    hits.anchors[np.uintp(count)], hits.places[np.uintp(count)] = anchor, place
    return count + is_hit


@step
def _link_line(hits: _Hits, coarse: Side, fine: Side, lines: Lines, first_tap: int, taps: int) -> None:
    """Each step of a walk waits for the last, so two walks take turns, over half of the anchors each."""
    anchors, keys, offset = coarse.keys, fine.keys, lines.offsets[first_tap // lines.length]
    span, half, low, high = (taps - 1) * lines.dilation, len(anchors) // 2, 0, 0
    for first in range(0, len(anchors) - half, _BATCH // 2):
        count = 0
        for anchor in range(first, min(first + _BATCH // 2, len(anchors) - half)):
            start, other = anchors[np.uintp(anchor)] + offset, anchors[np.uintp(anchor + half)] + offset
            low, high = _advance(keys, low, start), _advance(keys, high, other)
            count = _note(hits, count, anchor, low, keys[np.uintp(low)] <= start + span)
            count = _note(hits, count, anchor + half, high, keys[np.uintp(high)] <= other + span)
        while count:  # Link each line's next site, and keep the lines that have one more.
            count, listed = 0, count
            for hit in range(listed):
                anchor, at = hits.anchors[hit], hits.places[hit]
                start = anchors[np.uintp(anchor)] + offset
                distance = keys[np.uintp(at)] - start
                steps = distance if lines.dilation == 1 else distance // lines.dilation
                if steps * lines.dilation == distance:
                    tap, coarse_row, fine_row = (
                        first_tap + steps,
                        coarse.rows[np.uintp(anchor)],
                        fine.rows[np.uintp(at)],
                    )
                    coarse.table[np.uintp(tap * len(coarse.rows) + coarse_row)] = fine_row
                    fine.table[np.uintp(tap * len(fine.rows) + fine_row)] = coarse_row
                count = _note(hits, count, anchor, at + 1, keys[np.uintp(at + 1)] <= start + span)


@step
def _unlink(side: Side, first_tap: int, taps: int) -> None:
    entries = side.table[first_tap * len(side.rows) :]
    for at in range(taps * len(side.rows)):
        entries[at] = -1


@step
def _mirror(target: Side, source: Side, tap: int, opposite: int) -> None:
    count = len(source.rows)
    copy, entries = target.table[opposite * count :], source.table[tap * count :]
    for at in range(count):
        copy[at] = entries[at]


@kernel
def _link(queue: Array, coarse: Side, fine: Side, lines: Lines) -> None:
    """A task owns a line of taps in both tables. Rows come in any order, so no less could be its own."""
    hits = _Hits(alike(fine.keys, _BATCH), alike(fine.keys, _BATCH))
    stopped, line = alike(fine.keys, len(fine.keys) + _STOPS), len(lines.offsets) - 1 - take(queue)
    for at in range(len(stopped)):
        stopped[at] = fine.keys[at] if at < len(fine.keys) else _STOP
    while line >= 0:  # The last of mirrored lines have the most links.
        first_tap = line * lines.length
        taps = min(lines.length, lines.taps - first_tap)
        _unlink(coarse, first_tap, taps)
        _unlink(fine, first_tap, taps)
        _link_line(hits, coarse, Side(stopped, fine.rows, fine.table), lines, first_tap, taps)
        for tap in range(first_tap, first_tap + taps * lines.mirrored):
            _mirror(coarse, fine, tap, 2 * lines.taps - tap)
            _mirror(fine, coarse, tap, 2 * lines.taps - tap)
        if taps < lines.length:
            centre = lines.taps * len(fine.rows)
            for row in range(len(fine.rows)):
                coarse.table[np.uintp(centre + row)] = fine.table[np.uintp(centre + row)] = row
        line = len(lines.offsets) - 1 - take(queue)


def _lines(axes: list[Axis], mirrored: bool) -> Lines:
    *outer, last = axes
    moves = [[(tap * a.dilation - a.padding) << a.shift for tap in range(a.kernel_size)] for a in outer]
    offsets = [sum(each) - last.padding for each in itertools.product(*moves)]
    taps = len(offsets) * last.kernel_size
    if mirrored:
        offsets, taps = offsets[: len(offsets) // 2 + 1], taps // 2
    return Lines(np.array(offsets, np.int64), last.kernel_size, last.dilation, taps, mirrored)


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
    sites = flat(indices if indices.dtype == torch.int32 else indices.clamp(-1, 2**31 - 1).int())
    in_keys, in_rows, is_valid = sorted_keys(sites, fields, np.array([batch_size, *in_shape], np.int64))
    if not is_valid:
        check_sites(indices, batch_size, in_shape)
    if kind == "submanifold":
        out_keys, out_rows, out_sites = in_keys, in_rows, empty(indices.shape, torch.int32)
        flat(out_sites)[:] = sites  # Torch would wake its threads for this.
    else:
        out_keys = in_keys
        for axis in reversed(axes):
            out_keys = reach_along(out_keys, axis)
        out_rows = np.arange(len(out_keys), dtype=np.int64)
        out_sites = empty((len(out_keys), indices.shape[1]), torch.int32)
        unpack(flat(out_sites), out_keys, fields)

    sources, targets = empty((taps, len(out_keys)), torch.int32), empty((taps, len(in_keys)), torch.int32)
    outputs, inputs = Side(out_keys, out_rows, flat(sources)), Side(in_keys, in_rows, flat(targets))
    coarse, fine = (inputs, outputs) if transposed else (outputs, inputs)
    if max(stride) > 1:
        coarse = coarse._replace(keys=scaled(coarse.keys, fields, np.array([1, *stride], np.int64)))
    lines = _lines(axes, mirrored=kind == "submanifold" and taps % 2 == 1)
    threads = thread_count(len(coarse.keys) * len(lines.offsets) * _WORK_PER_SEARCH)
    run_tasks(_link, min(threads, len(lines.offsets)), coarse, fine, lines)
    return out_sites, sources, targets
