"""Correlation, with a pixel to each lane.

A task owns a band of one map's rows, a step apart, and walks down the other map. Each of that one's rows
meets up to `side` of the band's, which are kept in a ring, three at a time. Rows are copied with their
channels adjacent: whole planes apart, they would compete for a few sets of the cache.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import Array, flat
from mmops.backends.cpu._runtime.scratch import clear, scratch
from mmops.backends.cpu._runtime.threads import run_tasks, take, thread_count
from mmops.backends.cpu._simd import LANES, load, load_first, prefetch, store, store_first, whole_vectors
from mmops.backends.cpu._simd.lane_products import Factors, Sums, add_lane_products

_Three = tuple[int, int, int]


class _Sizes(NamedTuple):
    images: int
    channels: int
    height: int
    width: int
    reach: int
    step_y: int
    step_x: int
    side: int
    pitch: int  # Floats in a copied row of one channel,
    padded: int  # and in one with zeros as far as the steps reach.
    bands: int  # Into which the rows that are whole steps apart are cut.


class _Band(NamedTuple):
    image: int
    top: int
    rows: int


def _describe(maps: Tensor, reach: int, steps: Sequence[int]) -> tuple[_Sizes, int]:
    """Also return the number of threads."""
    (images, channels, height, width), (step_y, step_x), side = maps.shape, steps, 2 * reach + 1
    threads, pitch = thread_count(maps.numel() * side**2), whole_vectors.python(width)
    padded = whole_vectors.python(pitch + 2 * reach * step_x)
    bands = min(threads // math.gcd(threads, images * min(step_y, height)), -(-height // (3 * step_y)))
    return _Sizes(images, channels, height, width, reach, step_y, step_x, side, pitch, padded, bands), threads


@backend.kernel("correlation", dtypes=memory.WIDE_DTYPES)
def correlation(input1: Tensor, input2: Tensor, reach: int, steps: Sequence[int]) -> Tensor:
    s, threads = _describe(input1, reach, steps)
    volume = memory.empty((s.images, s.side, s.side, s.height, s.width), input1.dtype)
    run_tasks(_correlate, threads, flat(input1), flat(input2), flat(volume), s)
    return volume


@correlation.backward(deterministic=True)
def correlation_backward(
    grad_output: Tensor,
    input1: Tensor,
    input2: Tensor,
    reach: int,
    steps: Sequence[int],
    needs_grad: Sequence[bool],
) -> list[Tensor | None]:
    sizes, threads = _describe(input1, reach, steps)

    def gradient(other: Tensor, of_second: bool) -> Tensor:
        result = memory.empty(other.shape, other.dtype)
        run_tasks(_weigh_neighbours, threads, flat(grad_output), flat(other), flat(result), of_second, sizes)
        return result

    return [
        gradient(input2, False) if needs_grad[0] else None,
        gradient(input1, True) if needs_grad[1] else None,
    ]


@step
def _band_of(task: int, s: _Sizes) -> _Band:
    phases = min(s.step_y, s.height)
    group, band = task // s.bands, task % s.bands
    rows = (s.height - group % phases + s.step_y - 1) // s.step_y
    first, end = band * rows // s.bands, (band + 1) * rows // s.bands
    return _Band(group // phases, group % phases + first * s.step_y, end - first)


@step
def _three(first: int, end: int) -> _Three:
    """Count from `first`. Past the last number, it is repeated."""
    return first, min(first + 1, end - 1), min(first + 2, end - 1)


@step
def _times(numbers: _Three, factor: int) -> _Three:
    return numbers[0] * factor, numbers[1] * factor, numbers[2] * factor


@step
def _in_ring(rows: _Three, s: _Sizes) -> _Three:
    return _times((rows[0] % s.side, rows[1] % s.side, rows[2] % s.side), s.channels * s.pitch)


@step
def _ring_size(s: _Sizes) -> int:
    return min(s.side, s.height // (s.step_y * s.bands) + 2) * s.channels * s.pitch


@step
def _row_at(image: int, y: int, s: _Sizes) -> int:
    return (image * s.channels * s.height + y) * s.width


@step
def _copy(target: Array, to: int, source: Array, at: int, count: int) -> None:
    whole = max(count, 0) & -LANES
    for x in range(0, whole, LANES):
        store(target, to + x, load(source, at + x))
    if whole < count:
        store_first(target, to + whole, load_first(source, at + whole, count - whole), count - whole)


@step
def _fetch_next(maps: Array, at: int, s: _Sizes) -> None:
    """Start to fetch the band's next row. The processor does not follow so many planes by itself."""
    for x in range(0, s.width, LANES):
        prefetch(maps, at + s.step_y * s.width + x)


@step
def _copy_row(target: Array, to: int, pitch: int, maps: Array, image: int, y: int, s: _Sizes) -> None:
    for channel in range(s.channels):
        at = _row_at(image, y, s) + channel * s.height * s.width
        _copy(target, to + channel * pitch, maps, at, s.width)
        _fetch_next(maps, at, s)


@step
def _copy_padded(row: Array, maps: Array, band: _Band, turn: int, s: _Sizes) -> None:
    """Copy the row that the band meets in this turn. Its row `n` does so in the planes `turn - n`."""
    y = band.top + (turn - s.reach) * s.step_y
    if 0 <= y < s.height:
        _copy_row(row, s.reach * s.step_x, s.padded, maps, band.image, y, s)
    elif turn == 0 or y >= s.height:
        clear(row)


@kernel
def _correlate(queue: Array, first: Array, second: Array, volume: Array, s: _Sizes) -> None:
    ring, other = scratch(first, _ring_size(s)), scratch(first, s.channels * s.padded)
    block, plane = scratch(first, 9 * s.pitch), s.height * s.width
    sums = Sums(block, _times((0, 3, 6), s.pitch), _times((0, 1, 2), s.pitch))
    clear(ring)
    clear(other)
    band = _band_of(take(queue), s)
    while band.image < s.images:
        for turn in range(band.rows + s.side - 1):
            _copy_padded(other, second, band, turn, s)
            end = min(turn + 1, band.rows)
            if turn < band.rows:
                to, y = turn % s.side * s.channels * s.pitch, band.top + turn * s.step_y
                _copy_row(ring, to, s.pitch, first, band.image, y, s)
            for n in range(max(turn - s.side + 1, 0), end, 3):
                own = Factors(ring, _in_ring(_three(n, end), s), s.pitch)
                origin = (band.image * s.side + turn - n) * s.side * plane + (
                    band.top + n * s.step_y
                ) * s.width
                down = s.step_y * s.width - s.side * plane
                for j in range(0, s.side, 3):
                    clear(block)
                    moved = Factors(other, _times(_three(j, s.side), s.step_x), s.padded)
                    add_lane_products(sums, own, moved, s.channels, s.pitch)
                    for row in range(min(end - n, 3)):
                        for column in range(min(s.side - j, 3)):
                            to = origin + row * down + (j + column) * plane
                            _copy(volume, to, block, (3 * row + column) * s.pitch, s.width)
                            _fetch_next(volume, to, s)
        band = _band_of(take(queue), s)


@kernel
def _weigh_neighbours(
    queue: Array, upstream: Array, maps: Array, result: Array, of_second: bool, s: _Sizes
) -> None:
    """Sum the other map's pixels around each place, each times the gradient of their product."""
    ring, other = scratch(maps, _ring_size(s)), scratch(maps, s.channels * s.padded)
    weights, size = scratch(maps, 3 * s.side * s.pitch), s.channels * s.pitch
    clear(ring)
    clear(other)
    band = _band_of(take(queue), s)
    while band.image < s.images:
        for turn in range(band.rows + s.side - 1):
            _copy_padded(other, maps, band, turn, s)
            oldest, end = turn - s.side + 1, min(turn + 1, band.rows)
            for n in range(max(oldest, 0), end, 3):
                clear(weights)
                for row in range(n, min(n + 3, end)):
                    to, y = (row - n) * s.side * s.pitch, band.top + row * s.step_y
                    _gather_weights(weights[to:], upstream, band.image, y, turn - row, of_second, s)
                factors = Factors(weights, _times(_three(0, end - n), s.side * s.pitch), s.pitch)
                rows = _in_ring(_three(n, end), s)
                for channel in range(0, s.channels, 3):
                    channels = _three(channel, s.channels)
                    sums = Sums(ring, rows, _times(channels, s.pitch))
                    moved = Factors(other, _times(channels, s.padded), s.step_x)
                    add_lane_products(sums, factors, moved, s.side, s.pitch)
            if oldest >= 0:
                done, to = (
                    ring[oldest % s.side * size :],
                    _row_at(band.image, band.top + oldest * s.step_y, s),
                )
                for channel in range(s.channels):
                    _copy(result, to + channel * s.height * s.width, done, channel * s.pitch, s.width)
                clear(done[:size])
        band = _band_of(take(queue), s)


@step
def _gather_weights(
    weights: Array, upstream: Array, image: int, y: int, i: int, of_second: bool, s: _Sizes
) -> None:
    """The second map's pixel met its neighbour in the opposite plane, at that neighbour's place."""
    for j in range(s.side):
        plane, row, shift = i * s.side + j, y, 0
        if of_second:
            plane, row = s.side * s.side - 1 - plane, y + (i - s.reach) * s.step_y
            shift = (j - s.reach) * s.step_x
        if 0 <= row < s.height:
            at = ((image * s.side * s.side + plane) * s.height + row) * s.width + max(shift, 0)
            _copy(weights, j * s.pitch + max(-shift, 0), upstream, at, s.width - abs(shift))
