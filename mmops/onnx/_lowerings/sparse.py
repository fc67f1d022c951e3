"""Sparse convolution and pooling. Sites become their cells' numbers, which Unique sorts and matches."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch

from mmops.onnx._graph import cat, stack
from mmops.onnx._lowering import lowering
from mmops.onnx._lowerings._groups import groups_of_valid
from mmops.onnx._value import Value


@lowering("sparse_rulebook")
def sparse_rulebook(
    sites: Value,
    batch_size: int,
    in_shape: Sequence[int],
    out_shape: Sequence[int],
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    kind: str,
) -> tuple[Value, Value, Value]:
    graph, count = sites.graph, sites.size(0)
    taps = graph.constant(list(itertools.product(*map(range, kernel_size))))
    offsets = (taps * taps.like(dilation) - taps.like(padding))[:, None]
    position, steps = sites[:, 1:], sites.like(stride)
    if kind == "transposed":
        reached = position * steps + offsets
    else:
        reached = ((position - offsets) // steps).where(((position - offsets) % steps).eq(0), -1)
    wanted = _keys(sites[:, 0], reached, out_shape).reshape(-1)
    if kind == "submanifold":
        groups = groups_of_valid(cat([_keys(sites[:, 0], position, out_shape), wanted]))
        rows = groups.firsts.where(groups.firsts < count, -1).pad((0, 1), value=-1)
        out_sites, targets = sites, rows[groups.of_row[count:]]
    else:
        groups = groups_of_valid(wanted)
        out_sites, targets = _sites(groups.keys, out_shape), groups.of_row
    targets = targets.reshape(math.prod(kernel_size), -1)
    blank = graph.full([math.prod(kernel_size), out_sites.size(0) + 1], -1, torch.int64)
    sources = blank.scatter(1, targets + 1, graph.arange(count).expand(*targets.shape))
    return out_sites, sources[:, 1:], targets


def _keys(images: Value, position: Value, sizes: Sequence[int]) -> Value:
    """Number the cells in row-major order; -1 outside the grid."""
    keys = images
    for column, size in zip(position.unbind(len(sizes)), sizes, strict=True):
        keys = (keys * size + column).where((keys >= 0) & (column >= 0) & (column < size), -1)
    return keys


def _sites(keys: Value, sizes: Sequence[int]) -> Value:
    columns = []
    for size in reversed(sizes):
        columns.append(keys % size)
        keys = keys // size
    return stack([keys, *columns[::-1]], 1)


@lowering("sparse_convolution")
def sparse_convolution(features: Value, weight: Value, sources: Value, targets: Value) -> Value:
    rows = features.pad((0, 1), (0, 0))  # A source of -1 reads this last row.
    blank = features.graph.full([sources.size(1), weight.size(2)], 0, features.dtype)
    return features.graph.repeat(
        weight.fixed_size(0), lambda tap, total: [total + rows[sources[tap]] @ weight[tap]], blank
    )[0]


@lowering("sparse_max_pool")
def sparse_max_pool(features: Value, sources: Value, targets: Value) -> Value:
    rows = features.pad((0, 1), (0, 0), value=-math.inf)
    blank = features.graph.full([sources.size(1), features.size(1)], -math.inf, features.dtype)
    (largest,) = features.graph.repeat(
        sources.fixed_size(0), lambda tap, largest: [largest.maximum(rows[sources[tap]])], blank
    )
    return largest.where((sources >= 0).any(0)[:, None], 0)
