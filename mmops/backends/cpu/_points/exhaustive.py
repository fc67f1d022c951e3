"""Nearest neighbours among features, where no tree helps: four centres measure to 16 points at a time."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mmops.backends.cpu._points.candidates import (
    Candidates,
    candidate_floats,
    candidates_in,
    keep_sorted,
    sort,
    sort_from,
    write_sorted,
)
from mmops.backends.cpu._points.ranking import key_of
from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import Array, flat
from mmops.backends.cpu._runtime.scratch import scratch
from mmops.backends.cpu._runtime.threads import run_tasks, take, thread_count
from mmops.backends.cpu._simd import LANES, lane_bits, load, lowest_bit, splat, store

_TOGETHER = 4


def search_all(points: Tensor, centres: Tensor, k: int) -> Tensor:
    """Take `(B, N, D)` and `(B, M, D)` to `(B, M, k)`."""
    dtype, (clouds, rows, axes) = torch.promote_types(points.dtype, centres.dtype), centres.shape
    padded = functional.pad(points.to(dtype), (0, 0, 0, -points.shape[1] % LANES), value=math.nan)
    panels = padded.unflatten(1, (-1, LANES)).transpose(2, 3).contiguous()
    found, size = centres.new_zeros(clouds, rows, k, dtype=torch.int32), padded.shape[1]
    arrays = flat(found), flat(panels), flat(centres.to(dtype).contiguous())
    run_tasks(_search, thread_count(centres.numel() * size), *arrays, rows, size, axes, k)
    return found


@kernel
def _search(
    queue: Array, found: Array, panels: Array, centres: Array, rows: int, size: int, axes: int, k: int
) -> None:
    floats, squares = scratch(panels, candidate_floats(k)), scratch(panels, _TOGETHER * size)
    candidates, groups, task = candidates_in(floats), (rows + _TOGETHER - 1) // _TOGETHER, take(queue)
    while task // groups * rows * k < len(found):
        cloud = task // groups
        first, end = cloud * rows + task % groups * _TOGETHER, (cloud + 1) * rows
        _measure(squares, panels, cloud * size * axes, centres, first, end - 1, axes)
        for row in range(first, min(first + _TOGETHER, end)):
            write_sorted(
                found, row * k, candidates, _select(candidates, squares, (row - first) * size, size, k)
            )
        task = take(queue)


@step
def _measure(
    squares: Array, panels: Array, origin: int, centres: Array, first: int, last: int, axes: int
) -> None:
    """Fill a row of `squares` for each of four centres. Past the centre `last`, that one stands in."""
    size = len(squares) // _TOGETHER
    at = first * axes, min(first + 1, last) * axes, min(first + 2, last) * axes, min(first + 3, last) * axes
    for point in range(0, size, LANES):
        a = b = c = d = splat(squares, 0)
        for axis in range(axes):
            values = load(panels, origin + point * axes + axis * LANES)
            to_a, to_b = values - centres[np.uintp(at[0] + axis)], values - centres[np.uintp(at[1] + axis)]
            to_c, to_d = values - centres[np.uintp(at[2] + axis)], values - centres[np.uintp(at[3] + axis)]
            a, b, c, d = a + to_a * to_a, b + to_b * to_b, c + to_c * to_c, d + to_d * to_d
        store(squares, point, a)
        store(squares, size + point, b)
        store(squares, 2 * size + point, c)
        store(squares, 3 * size + point, d)


@step
def _select(candidates: Candidates, squares: Array, origin: int, size: int, k: int) -> int:
    """Return how many are found. Points come in the order of their indices, so a tie never displaces."""
    count, limit, last_rank = 0, k, squares.dtype.type(math.inf)
    for first in range(0, size, LANES):
        lanes = lane_bits(load(squares, origin + first) < last_rank)
        while lanes:
            point = first + lowest_bit(lanes)
            candidates.ranks[count], candidates.keys[count] = squares[origin + point], key_of(squares, point)
            count, lanes = count + 1, lanes & lanes - 1
        if count >= limit or first + LANES == size:
            sort(candidates, count)
            if count >= k:
                count, limit, last_rank = k, sort_from(k), keep_sorted(candidates, k)[0]
    return count
