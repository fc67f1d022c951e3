"""Grouping rows by a key, and finding rows in a batch or a stack of clouds."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from mmops.onnx._graph import cat
from mmops.onnx._value import Size, Value


class Groups(NamedTuple):
    """The distinct keys, and of each the first row and the count; and the group of each row."""

    keys: Value
    firsts: Value
    of_row: Value
    counts: Value

    def ranks(self) -> Value:
        """Return how many earlier rows each row's group has."""
        order, starts = self.of_row.argsort(), self.counts.cumsum() - self.counts
        return order.scatter(0, order, order.graph.arange(order.size(0)) - starts[self.of_row[order]])


def groups_of(keys: Value, sorted: bool = True) -> Groups:
    """Group numbers, or rows of them: in rising order, or in that of their first rows."""
    results = [(keys.dtype, keys.rank), *[(torch.int64, 1)] * 3]
    axis = {"axis": 0} if keys.rank > 1 else {}
    return Groups(*keys.graph.nodes("Unique", [keys], results, sorted=int(sorted), **axis))


def groups_of_valid(keys: Value, sorted: bool = True) -> Groups:
    """Leave out the rows whose key is -1. Their group is -1."""
    first = keys.graph.full([1, *keys.shape[1:]], -1, keys.dtype)
    keys, firsts, of_row, counts = (each[1:] for each in groups_of(cat([first, keys]), sorted))
    return Groups(keys, firsts - 1, of_row - 1, counts)


def reduce_groups(rows: Value, groups: Value, count: Size, reduction: str) -> Value:
    """Take `(N, C)` to each group's sum or maximum, `(count, C)`. Group -1 is dropped."""
    rows.graph.require_opset(18 if reduction == "max" else 16, f"its {reduction}")
    blank = rows.graph.full([count + 1, rows.size(1)], -math.inf if reduction == "max" else 0, rows.dtype)
    at = (groups + 1)[:, None].expand(1, rows.size(1))
    return blank.scatter(0, at, rows, reduction="max" if reduction == "max" else "add")[1:]


def rows_of_batch(table: Value, indices: Value) -> Value:
    """Take `(B, N, ...)` and `(B, ...)` to each cloud's own rows."""
    clouds, count, *rest = table.shape
    starts = (table.graph.arange(clouds) * count)[(slice(None), *[None] * (indices.rank - 1))]
    return table.reshape(-1, *rest)[indices + starts]


def cloud_of_each_row(counts: Value, row_counts: Value, rows: Value) -> tuple[Value, Value]:
    """Return where each row's cloud starts and ends in a stack, as columns."""
    bounds = counts.pad((1, 1)).cumsum()
    cloud = (counts.graph.arange(rows)[:, None] >= row_counts.cumsum()).long().sum(1)[:, None]
    return bounds[cloud], bounds[cloud + 1]


def first_hits(hits: Value, count: int) -> Value:
    """Return the first `count` places along the last axis that are True, and after them its length."""
    length = hits.size(-1)
    numbers = hits.graph.arange(length).where(hits, length)
    padding = length.expand(*hits.shape[:-1], count)
    return cat([numbers, padding], -1).topk(count, largest=False)[0]
