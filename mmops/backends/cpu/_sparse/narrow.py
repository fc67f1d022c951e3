"""Layers from 16 channels to 16, with which the usual backbones start, on the most sites.

Setting up a block of `products` would cost more than its sums. Here a tap's weight, or its gradient, stays
in registers while the pairs stream past, and both gradients come from one list. It takes AVX-512.
"""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import Array, empty, flat
from mmops.backends.cpu._runtime.processor import HAS_WIDE_REGISTERS
from mmops.backends.cpu._runtime.scratch import alike, clear
from mmops.backends.cpu._runtime.threads import run_tasks, take, thread_count
from mmops.backends.cpu._simd import LANES, load, prefetch, splat, store
from mmops.backends.cpu._simd.matrix import Matrix
from mmops.backends.cpu._simd.squares import (
    Square,
    load_square,
    plus_outer_product,
    plus_product,
    store_square,
)
from mmops.backends.cpu._simd.transpose import transpose_square
from mmops.backends.cpu._sparse.links import Links, list_links
from mmops.backends.cpu._sparse.partials import TASKS, summed

_SQUARE = LANES * LANES
_MOST_TAPS = 7**3  # Each task has a gradient of the whole weight.
_TILE = 1024
_AHEAD = 16  # Links between the row that is fetched and the one that is multiplied.
_ROOM = _TILE + max(LANES, _AHEAD)
_WORK_PER_ENTRY = 48  # In multiply-adds, for a thin scan.


@step
def _add_products(
    output: Array, features: Array, square: Square, links: Links, count: int, next_read: Array
) -> None:
    """The rows of `next_read` that match the output's start to be fetched."""
    for link in range(_AHEAD):
        prefetch(features, links.entries[link] * LANES)
    link = 0
    while link < count:
        source, at = links.entries[np.uintp(link)] * LANES, links.rows[np.uintp(link)] * LANES
        prefetch(features, links.entries[np.uintp(link + _AHEAD)] * LANES)
        prefetch(next_read, at)
        if source < len(features):
            store(output, at, plus_product(load(output, at), features, source, square))
        else:
            store(output, at, splat(output, math.nan))
        link += 1


@step
def _add_outer_products(sums: Array, features: Array, grad_output: Array, links: Links, count: int) -> None:
    square, link = load_square(sums, 0), 0
    while link < count:
        target, at = links.entries[np.uintp(link)] * LANES, links.rows[np.uintp(link)] * LANES
        if target < len(grad_output):
            square = plus_outer_product(square, features, at, load(grad_output, target))
        link += 1
    store_square(sums, 0, square)


@kernel
def _convolve(queue: Array, output: Array, features: Array, weight: Array, sources: Array, tile: int) -> None:
    rows, links = len(output) // LANES, Links(alike(sources, _ROOM), alike(sources, _ROOM))
    first = take(queue) * tile
    while first < rows:
        end = min(first + tile, rows)
        clear(output[first * LANES : end * LANES])
        for tap in range(len(weight) // _SQUARE):
            count = list_links(links, sources, rows, tap, first, end)
            _add_products(output, features, load_square(weight, tap * _SQUARE), links, count, output)
        first = take(queue) * tile


@kernel
def _differentiate(
    queue: Array,
    grad_features: Array,
    partials: Array,
    grad_output: Array,
    features: Array,
    weight: Array,
    targets: Array,
) -> None:
    """A task takes a run of the rows, and sums its part of the weight's gradient in `partials`."""
    rows, links = len(features) // LANES, Links(alike(targets, _ROOM), alike(targets, _ROOM))
    runs, transposed = len(partials) // len(weight), alike(weight, len(weight))
    for at in range(0, len(weight), _SQUARE):
        transpose_square(Matrix(transposed, at, LANES), Matrix(weight, at, LANES))
    run = take(queue)
    while run < runs:
        sums, end_row = partials[run * len(weight) : (run + 1) * len(weight)], (run + 1) * rows // runs
        clear(sums)
        for first in range(run * rows // runs, end_row, _TILE):
            end = min(first + _TILE, end_row)
            clear(grad_features[first * LANES : end * LANES])
            for tap in range(len(weight) // _SQUARE):
                count, at = list_links(links, targets, rows, tap, first, end), tap * _SQUARE
                _add_products(grad_features, grad_output, load_square(transposed, at), links, count, features)
                _add_outer_products(sums[at:], features, grad_output, links, count)
        run = take(queue)


def takes(weight: Tensor) -> bool:
    taps, depth, width = weight.shape
    return (
        HAS_WIDE_REGISTERS
        and weight.dtype is torch.float32
        and depth == width == LANES
        and taps <= _MOST_TAPS
    )


def convolve(features: Tensor, weight: Tensor, sources: Tensor) -> Tensor:
    taps, rows = sources.shape
    threads, output = thread_count(taps * rows * _WORK_PER_ENTRY), empty((rows, LANES), torch.float32)
    tasks = -(-rows // (_TILE * threads)) * threads
    run_tasks(
        _convolve, threads, flat(output), flat(features), flat(weight), flat(sources), -(-rows // tasks)
    )
    return output


def differentiate(
    grad_output: Tensor, features: Tensor, weight: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor]:
    grad_features = empty(features.shape, torch.float32)
    partials = empty((min(features.shape[0] // _TILE + 1, TASKS), *weight.shape), torch.float32)
    tensors = grad_features, partials, grad_output, features, weight, targets
    run_tasks(_differentiate, thread_count(2 * targets.numel() * _WORK_PER_ENTRY), *map(flat, tensors))
    return grad_features, summed(partials)
