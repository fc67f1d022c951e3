"""Sparse max pooling. Both passes gather, so that a task owns the rows that it writes."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import ALL_DTYPES, Array, empty, flat
from mmops.backends.cpu._runtime.scratch import indices
from mmops.backends.cpu._runtime.threads import run_tasks, take, thread_count
from mmops.backends.cpu._simd import LANES, is_nan, load_first, maximum, splat, store_first, where

_ROWS_PER_TASK = 256


class Table(NamedTuple):
    """`(taps, rows)` entries that name rows of another tensor, which has `linked_rows`."""

    entries: Array
    taps: int
    rows: int
    linked_rows: int


@step
def _list_links(links: Array, table: Table, row: int) -> tuple[int, bool]:
    """List the rows that `row` is linked to. Returns how many, and whether an entry is past the last."""
    count, highest = 0, -1
    for tap in range(table.taps):
        linked = int(table.entries[np.uintp(tap * table.rows + row)])
        links[np.uintp(count)], highest = linked, max(highest, linked)
        count += int(np.uintp(linked) < np.uintp(table.linked_rows))
    return count, highest >= table.linked_rows


@kernel
def _pool(queue: Array, output: Array, features: Array, sources: Table, channels: int) -> None:
    links = indices(sources.taps)
    first = take(queue) * _ROWS_PER_TASK
    while first < sources.rows:
        for row in range(first, min(first + _ROWS_PER_TASK, sources.rows)):
            count, has_strays = _list_links(links, sources, row)
            for channel in range(0, channels, LANES):
                largest = splat(features, math.nan if has_strays else -math.inf if count else 0.0)
                for link in range(count):
                    values = load_first(features, links[link] * channels + channel, channels - channel)
                    largest = where(is_nan(values), values, maximum(values, largest))
                store_first(output, row * channels + channel, largest, channels - channel)
        first = take(queue) * _ROWS_PER_TASK


@kernel
def _differentiate(
    queue: Array,
    grad_features: Array,
    grad_output: Array,
    features: Array,
    output: Array,
    targets: Table,
    channels: int,
) -> None:
    links = indices(targets.taps)
    first = take(queue) * _ROWS_PER_TASK
    while first < targets.rows:
        for row in range(first, min(first + _ROWS_PER_TASK, targets.rows)):
            count, _ = _list_links(links, targets, row)
            for channel in range(0, channels, LANES):
                lanes = channels - channel
                own, total = load_first(features, row * channels + channel, lanes), splat(features, 0.0)
                for link in range(count):
                    at = links[link] * channels + channel
                    is_largest = own - load_first(output, at, lanes) == 0
                    total += where(is_largest, load_first(grad_output, at, lanes), 0.0)
                store_first(grad_features, row * channels + channel, total, lanes)
        first = take(queue) * _ROWS_PER_TASK


def _table(entries: Tensor, linked: Tensor) -> Table:
    return Table(flat(entries), entries.shape[0], entries.shape[1], linked.shape[0])


@backend.kernel("sparse_max_pool", dtypes=ALL_DTYPES)
def sparse_max_pool(features: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
    channels = features.shape[1]
    output, threads = (
        empty((sources.shape[1], channels), features.dtype),
        thread_count(sources.numel() * channels),
    )
    run_tasks(_pool, threads, flat(output), flat(features), _table(sources, features), channels)
    return output


@sparse_max_pool.backward(deterministic=True)
def sparse_max_pool_backward(
    grad_output: Tensor, features: Tensor, sources: Tensor, targets: Tensor
) -> Tensor:
    """The maxima are found again, so that the next layer may overwrite them."""
    output, channels = sparse_max_pool(features, sources, targets), features.shape[1]
    grad_features = empty(features.shape, features.dtype)
    arrays = flat(grad_features), flat(grad_output), flat(features), flat(output)
    run_tasks(
        _differentiate, thread_count(targets.numel() * channels), *arrays, _table(targets, output), channels
    )
    return grad_features
