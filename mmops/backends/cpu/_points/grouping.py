"""Grouping points by an integer key, with a hash table, and reducing the features of each group."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import DTypeLike

from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import Array, empty, flat
from mmops.backends.cpu._runtime.pages import SMALLEST
from mmops.backends.cpu._runtime.scratch import clear, indices
from mmops.backends.cpu._simd import prefetch

MAX, MEAN, SUM = range(3)
REDUCTIONS = {"max": MAX, "mean": MEAN, "avg": MEAN, "sum": SUM}

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)
_KEYS_AHEAD, _ROWS_AHEAD = 32, 8
_FLOATS_PER_LINE = 16
# Keys whose entries are fetched together, before any is looked up.
KEYS_PER_BATCH = 128
_ROOMY_SLOTS = 1 << 19


@step
def table_size(groups: int) -> int:
    """Return the length of a table of pairs. The groups fill at most a third, or half of a large one."""
    slots = 2
    while slots < (3 if slots < _ROOMY_SLOTS else 2) * groups:
        slots *= 2
    return 2 * slots


@step
def _hash(key: int) -> int:
    """Mix twice: the cells of a grid are evenly spaced, and one product could bunch them."""
    mixed = np.uint64(key) * _GOLDEN
    return int((mixed ^ (mixed >> _HALF)) * _GOLDEN >> _HALF)


@step
def number_keys(groups: Array, firsts: Array, table: Array, slots: Array, keys: Array, limit: int) -> int:
    """Number the first `limit` distinct keys as they appear, and return how many there are.

    `groups` gets each key's number, or -1 for a negative key or one past the limit. `firsts` gets where each
    number first occurs, and needs room for one more. `table` has the keys' dtype, and `slots` holds a batch.
    """
    size, found = table_size(min(len(keys), limit)), 0
    clear(table[:size])  # An entry is a key and its number, each plus one.
    for start in range(0, len(keys), KEYS_PER_BATCH):
        batch = keys[start : start + KEYS_PER_BATCH]
        for at in range(len(batch)):
            slots[at] = _hash(batch[at]) & size - 2
            prefetch(table, slots[at])
        for at in range(len(batch)):
            # Whether a key is new can't be predicted, so only a collision takes a branch.
            key, slot = max(batch[at] + 1, 0), slots[at]
            while min(int(table[np.uintp(slot)]), table[np.uintp(slot)] ^ key):
                slot = slot + 2 & size - 2
            held, number = table[np.uintp(slot)], table[np.uintp(slot + 1)]
            if_new = (held - 1 & -key & found - limit) >> 63  # All bits are set, or none.
            firsts[np.uintp(found)] = start + at
            found -= if_new
            number |= found & if_new
            table[np.uintp(slot)], table[np.uintp(slot + 1)] = held | key & if_new, number
            groups[np.uintp(start + at)] = number - 1
    return found


@step
def list_members(members: Array, starts: Array, groups: Array) -> None:
    """Sort the positions in `groups` stably, so that group g has `members[starts[g] : starts[g + 1]]`."""
    clear(starts)
    for at in range(len(groups)):
        starts[np.uintp(groups[at] + 1)] += 1
    starts[0] = total = 0
    for at in range(1, len(starts)):
        starts[at], total = total, total + starts[at]
    for at in range(len(groups)):
        prefetch(starts, groups[np.uintp(min(at + _KEYS_AHEAD, len(groups) - 1))] + 1)
        if groups[at] >= 0:
            following = np.uintp(groups[at] + 1)
            members[np.uintp(starts[following])] = at
            starts[following] += 1


@kernel
def _number_keys(groups: Array, firsts: Array, table: Array, keys: Array, limit: int) -> int:
    return number_keys(groups, firsts, table, indices(KEYS_PER_BATCH), keys, limit)


@kernel
def _list_members(members: Array, starts: Array, groups: Array) -> None:
    list_members(members, starts, groups)


def integers(count: int, dtype: DTypeLike) -> Array:
    """Allocate an array. A large one lies on kept blocks: fresh pages would cost as much as filling it."""
    size = count * np.dtype(dtype).itemsize
    return np.empty(count, dtype) if size < SMALLEST else flat(empty((size,), torch.uint8)).view(dtype)


def numbered(keys: Array, limit: int) -> tuple[Array, Array]:
    """Return the `groups` and `firsts` of `number_keys`."""
    limit = min(len(keys), limit)
    groups, firsts = integers(len(keys), np.int32), integers(limit + 1, np.int32)
    table = integers(table_size.python(limit), keys.dtype)
    return groups, firsts[: _number_keys(groups, firsts, table, keys, limit)]


def members_of(groups: Array, count: int) -> tuple[Array, Array]:
    """Return the `members` and `starts` of `list_members`, for `count` groups."""
    members, starts = integers(len(groups), np.int32), integers(count + 1, np.int32)
    _list_members(members, starts, groups)
    return members[: starts[-1]], starts


@step
def prefetch_row(rows: Array, row: int) -> None:
    """Start to fetch a row of a matrix."""
    for column in range(0, rows.shape[1], _FLOATS_PER_LINE):
        prefetch(rows[row], column)


@step
def reduce_rows(
    result: Array, winners: Array, features: Array, members: Array, start: int, stop: int, reduction: int
) -> None:
    """Reduce the rows `members[start:stop]` of `features`, of which there is at least one, into `result`.

    For `MAX`, `winners` gets each channel's first row with the largest value. NaN is largest.
    """
    for at in range(start, stop):
        prefetch_row(features, members[min(at + _ROWS_AHEAD, len(members) - 1)])
        member = members[at]
        row = features[member]
        if at == start:
            for channel in range(len(result)):
                result[channel] = row[channel]
            for channel in range(len(winners)):
                winners[channel] = member
        elif reduction == MAX:
            for channel in range(len(result)):
                value, best, winner = row[channel], result[channel], winners[channel]
                wins = (not value <= best) & (best == best)
                result[channel], winners[channel] = value if wins else best, member if wins else winner
        else:
            for channel in range(len(result)):
                result[channel] += row[channel]
    if reduction == MEAN:
        count = result.dtype.type(stop - start)
        for channel in range(len(result)):
            result[channel] /= count
