"""Grouping points by an integer key, with a hash table, and reducing the features of each group."""

from __future__ import annotations

import numpy as np

from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import Array
from mmops.backends.cpu._runtime.scratch import alike, clear
from mmops.backends.cpu._simd import prefetch

MAX, MEAN, SUM = range(3)
REDUCTIONS = {"max": MAX, "mean": MEAN, "avg": MEAN, "sum": SUM}

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)
_KEYS_AHEAD, _ROWS_AHEAD = 32, 8
_FLOATS_PER_LINE = 16


@step
def table_size(groups: int) -> int:
    """Return a power of two that so many groups fill at most a third of."""
    size = 2
    while size < 3 * groups:
        size *= 2
    return size


@step
def _hash(key: int) -> int:
    """Mix twice: the cells of a grid are evenly spaced, and one product could bunch them."""
    mixed = np.uint64(key) * _GOLDEN
    return int((mixed ^ (mixed >> _HALF)) * _GOLDEN >> _HALF)


@step
def number_keys(groups: Array, counts: Array, distinct: Array, table: Array, keys: Array, limit: int) -> int:
    """Number the first `limit` distinct keys as they appear, and return how many there are.

    `groups` gets each key's number, or -1 for a negative key or one past the limit. `distinct` and `counts`
    get each number's key and how often it occurs.
    """
    mask, found = table_size(min(len(keys), limit)) - 1, 0
    clear(table[: mask + 1])  # An entry is a number plus one.
    last = len(keys) - 1
    for at in range(len(keys)):
        prefetch(table, _hash(keys[np.uintp(min(at + _KEYS_AHEAD, last))]) & mask)
        # The entry that was fetched half as far ahead has arrived, and names what to fetch next.
        likely = table[np.uintp(_hash(keys[np.uintp(min(at + _KEYS_AHEAD // 2, last))]) & mask)] - 1
        prefetch(distinct, likely)
        prefetch(counts, likely)
        key, group = keys[at], -1
        if key >= 0 and limit > 0:
            # Whether a key is new can't be predicted, so only a collision takes a branch.
            slot = _hash(key) & mask
            group = table[np.uintp(slot)] - 1
            while min(group + 1, int(distinct[np.uintp(max(group, 0))] != key)):
                slot = (slot + 1) & mask
                group = table[np.uintp(slot)] - 1
            is_new = int(group < 0)
            if found + is_new <= limit:
                group += is_new * (found + 1)
                table[np.uintp(slot)], distinct[np.uintp(group)] = group + 1, key
                counts[np.uintp(group)] = counts[np.uintp(group)] * (1 - is_new) + 1
                found += is_new
        groups[at] = group
    return found


@step
def list_members(members: Array, starts: Array, groups: Array, counts: Array) -> None:
    """Sort the positions in `groups` stably, so that group g has `members[starts[g] : starts[g + 1]]`."""
    starts[0] = total = 0
    for group in range(len(counts)):
        starts[group + 1], total = total, total + counts[group]
    for at in range(len(groups)):
        prefetch(starts, groups[np.uintp(min(at + _KEYS_AHEAD, len(groups) - 1))] + 1)
        if groups[at] >= 0:
            following = np.uintp(groups[at] + 1)
            members[np.uintp(starts[following])] = at
            starts[following] += 1


@kernel
def _number_keys(groups: Array, counts: Array, distinct: Array, keys: Array) -> int:
    return number_keys(groups, counts, distinct, alike(groups, table_size(len(counts))), keys, len(counts))


@kernel
def _list_members(members: Array, starts: Array, groups: Array, counts: Array) -> None:
    list_members(members, starts, groups, counts)


def numbered(keys: Array, limit: int) -> tuple[Array, Array, Array]:
    """Return the `groups`, `counts` and `distinct` of `number_keys`."""
    most = min(len(keys), limit)
    groups, counts, distinct = (
        np.empty(len(keys), np.int32),
        np.empty(most, np.int32),
        np.empty(most, np.int64),
    )
    found = _number_keys(groups, counts, distinct, keys)
    return groups, counts[:found], distinct[:found]


def members_of(groups: Array, counts: Array) -> tuple[Array, Array]:
    """Return the `members` and `starts` of `list_members`."""
    members, starts = np.empty(len(groups), np.int32), np.empty(len(counts) + 1, np.int32)
    _list_members(members, starts, groups, counts)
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
