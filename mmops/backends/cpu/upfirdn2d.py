"""Polyphase resampling: the inserted zeros and the dropped pixels are never touched.

Along an axis, the outputs repeat a pattern of taps every `up / gcd` pixels: the phases. Meanwhile the input
moves on by `down / gcd` pixels: the stride. A band of rows is staged with each row's columns sorted by their
remainder by that stride, so that every tap of a phase reads consecutive floats.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from mmops._upfirdn import differentiate_with_itself
from mmops.backends.cpu import backend
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import Step, kernel, step
from mmops.backends.cpu._runtime.memory import Array, flat
from mmops.backends.cpu._runtime.scratch import clear, scratch
from mmops.backends.cpu._runtime.threads import run_tasks, take, thread_count
from mmops.backends.cpu._simd import (
    LANES,
    interleave,
    load,
    load_first,
    splat,
    store,
    store_first,
    whole_vectors,
)
from mmops.backends.cpu._simd.blocks import add_scaled, over_channels, store_block
from mmops.backends.cpu._simd.streaming import copy_out, finish_streaming, is_worth_streaming

Pair = Sequence[int]

_STAGED_FLOATS = 1 << 15  # A band stays in the second cache.


class _Axis(NamedTuple):
    length: int  # Of the input.
    result: int
    phases: int
    stride: int
    first: int  # The first input pixel that output 0's group of phases reads; it may lie outside.
    span: int  # How many it reads.


class _Plan(NamedTuple):
    y: _Axis
    x: _Axis
    band: int  # Groups of row phases in a task.
    run: int  # Staged floats for one remainder of one row.
    starts: Array  # For each pair of phases, where its taps start in the next two.
    offsets: Array  # Into the staged band.
    taps: Array  # Into the filter.


@backend.kernel("upfirdn2d", dtypes=memory.WIDE_DTYPES)
def upfirdn2d(input: Tensor, filter: Tensor, up: Pair, down: Pair, padding: Pair, gain: float) -> Tensor:
    plan = _plan(input.shape[2:], filter.shape, tuple(up), tuple(down), tuple(padding))
    result, pixels = memory.empty((*input.shape[:2], plan.y.result, plan.x.result), input.dtype), flat(input)
    weights = (flat(filter)[plan.taps] * gain).astype(pixels.dtype)
    threads = thread_count(result.numel() * (4 + len(weights) // (len(plan.starts) - 1)))
    run_tasks(_resample, threads, pixels, weights, flat(result), plan, is_worth_streaming(result))
    return result


differentiate_with_itself(upfirdn2d, backend.name)


def _describe_axis(
    length: int, size: int, up: int, down: int, before: int, after: int
) -> tuple[_Axis, list[list[tuple[int, int]]]]:
    """Also return, for each phase, its taps with the pixel that each reads, counted from `first`."""
    common = math.gcd(up, down)
    first, phases = -(before // up), up // common
    starts = [phase * down - before for phase in range(phases)]
    taps = [[(tap, (at + tap) // up - first) for tap in range(-at % up, size, up)] for at in starts]
    span = max([pixel for each in taps for _, pixel in each], default=0) + 1
    result = (length * up + before + after - size) // down + 1
    return _Axis(length, result, phases, down // common, first, span), taps


@functools.lru_cache(maxsize=256)
def _plan(size: Pair, filter_size: Pair, up: Pair, down: Pair, padding: Pair) -> _Plan:
    y, row_taps = _describe_axis(size[0], filter_size[0], up[1], down[1], *padding[2:])
    x, column_taps = _describe_axis(size[1], filter_size[1], up[0], down[0], *padding[:2])
    run = -(-x.result // (x.phases * LANES)) * LANES + -(-x.span // x.stride)
    band = min(max(_STAGED_FLOATS // (run * x.stride * y.stride), 8), -(-y.result // y.phases))
    phases = [
        [
            ((row * x.stride + column % x.stride) * run + column // x.stride, i * filter_size[1] + j)
            for i, row in rows
            for j, column in columns
        ]
        for rows in row_taps
        for columns in column_taps
    ]
    offsets, taps = np.array([tap for each in phases for tap in each], np.int64).reshape(-1, 2).T
    starts = np.cumsum([0, *map(len, phases)], dtype=np.int64)
    return _Plan(y, x, band, run, starts, offsets.copy(), taps.copy())


@kernel
def _resample(queue: Array, input: Array, weights: Array, result: Array, plan: _Plan, streams: bool) -> None:
    y, x = plan.y, plan.x
    rows_per_task, row_floats = plan.band * y.phases, plan.run * x.stride
    bands, staged_rows = -(-y.result // rows_per_task), (plan.band - 1) * y.stride + y.span
    staged = scratch(input, staged_rows * row_floats + LANES)
    groups = whole_vectors(-(-x.result // x.phases))
    sums, line = scratch(input, x.phases * groups), scratch(input, x.phases * groups)
    clear(staged)  # The padding at the sides stays.
    task = take(queue)
    while task < len(input) // (y.length * x.length) * bands:
        plane, band = task // bands, task % bands
        for row in range(staged_rows):
            source = y.first + band * plan.band * y.stride + row
            at = (plane * y.length + source) * x.length if 0 <= source < y.length else -1
            _stage_row(staged, row * row_floats, input, at, plan)
        for row in range(min(rows_per_task, y.result - band * rows_per_task)):
            target = (plane * y.result + band * rows_per_task + row) * x.result
            origin, phase = row // y.phases * y.stride * row_floats, row % y.phases * x.phases
            for own in range(x.phases):
                _filter(groups, (sums, own * groups, staged, origin, phase + own, weights, plan))
            _interleave_phases(line, sums, groups, x.phases)
            copy_out(result, target, line if x.phases > 1 else sums, x.result, streams)
        task = take(queue)
    finish_streaming()


@step
def _stage_row(staged: Array, start: int, input: Array, at: int, plan: _Plan) -> None:
    """Copy the row that begins `at` in the input, or zeros if that is negative."""
    x = plan.x
    for remainder in range(x.stride):
        first, target = x.first + remainder, start + remainder * plan.run
        begin, end = max(-(first // x.stride), 0), min(-((first - x.length) // x.stride), plan.run)
        if at < 0 or x.stride == 1:
            for column in range(begin, end, LANES):
                values = load_first(input, at + first + column, end - column if at >= 0 else 0)
                store_first(staged, target + column, values, end - column)
        else:
            for column in range(begin, end):
                staged[target + column] = input[at + first + column * x.stride]


@over_channels
def _filter(load_block: Step, fill_block: Step) -> Step:
    """Put one phase of a row at `sums[at]`."""

    @step
    def filter_block(group: int, _: int, args: tuple[Array, int, Array, int, int, Array, _Plan]) -> None:
        sums, at, staged, origin, phase, weights, plan = args
        block = fill_block(splat(staged, 0))
        for tap in range(plan.starts[np.uintp(phase)], plan.starts[np.uintp(phase + 1)]):
            values = load_block(staged, origin + group + plan.offsets[np.uintp(tap)], LANES)
            block = add_scaled(block, values, weights[np.uintp(tap)])
        store_block(sums, at + group, block)

    return filter_block


@step
def _interleave_phases(line: Array, sums: Array, groups: int, phases: int) -> None:
    """Each phase has `groups` floats of `sums`. A single one needs no `line`."""
    if phases == 2:
        for group in range(0, groups, LANES):
            low, high = interleave(load(sums, group), load(sums, groups + group))
            store(line, 2 * group, low)
            store(line, 2 * group + LANES, high)
    elif phases > 2:
        for phase in range(phases):
            for group in range(groups):
                line[np.uintp(group * phases + phase)] = sums[np.uintp(phase * groups + group)]
