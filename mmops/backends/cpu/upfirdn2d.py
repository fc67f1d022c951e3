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
    deinterleave,
    load_first,
    prefetch,
    splat,
    store_first,
    whole_vectors,
)
from mmops.backends.cpu._simd.blocks import Block, add_scaled, interleave_blocks, over_channels
from mmops.backends.cpu._simd.streaming import finish_streaming, is_worth_streaming, store_out

Pair = Sequence[int]

_STAGED_FLOATS = 1 << 15  # A band stays in the second cache.
_ROWS_AHEAD, _FLOATS_AHEAD = 2, 1024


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
    sums, is_direct = scratch(input, x.phases * groups), x.phases <= 2
    clear(staged)  # The padding at the sides stays.
    task = take(queue)
    while task < len(input) // (y.length * x.length) * bands:
        plane, band = task // bands, task % bands
        ready = 0
        for row in range(min(rows_per_task, y.result - band * rows_per_task)):
            # Rows are staged just ahead of their use, so that the sums hide the wait for memory.
            while ready < min(row // y.phases * y.stride + y.span + _ROWS_AHEAD, staged_rows):
                source = y.first + band * plan.band * y.stride + ready
                at = (plane * y.length + source) * x.length if 0 <= source < y.length else -1
                for ahead in range(_FLOATS_AHEAD, _FLOATS_AHEAD + x.length, LANES):
                    prefetch(input, at + ahead)
                _stage_row(staged, ready * row_floats, input, at, plan)
                ready += 1
            target = (plane * y.result + band * rows_per_task + row) * x.result
            origin, phase = row // y.phases * y.stride * row_floats, row % y.phases * x.phases
            for own in range(1 if is_direct else x.phases):
                line = result[target : target + x.result] if is_direct else sums[own * groups :]
                _filter(groups, (line, streams & is_direct, staged, origin, phase + own, weights, plan))
            for own in range(0 if is_direct else x.phases):
                for group in range((x.result - own + x.phases - 1) // x.phases):
                    result[np.uintp(target + group * x.phases + own)] = sums[np.uintp(own * groups + group)]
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
        elif x.stride == 2:
            for column in range(begin, end, LANES):
                source, count = at + first + 2 * column, 2 * (end - column) - 1
                pair = load_first(input, source, count), load_first(input, source + LANES, count - LANES)
                store_first(staged, target + column, deinterleave(pair[0], pair[1])[0], end - column)
        else:
            for column in range(begin, end):
                staged[target + column] = input[at + first + column * x.stride]


@over_channels
def _filter(load_block: Step, fill_block: Step) -> Step:
    """Put one phase of a row into `line`; or, if it has two phases, both in turn."""

    @step
    def sum_taps(staged: Array, origin: int, phase: int, weights: Array, plan: _Plan) -> Block:
        block = fill_block(splat(staged, 0))
        for tap in range(plan.starts[np.uintp(phase)], plan.starts[np.uintp(phase + 1)]):
            values = load_block(staged, origin + plan.offsets[np.uintp(tap)], LANES)
            block = add_scaled(block, values, weights[np.uintp(tap)])
        return block

    @step
    def filter_block(group: int, _: int, args: tuple[Array, bool, Array, int, int, Array, _Plan]) -> None:
        line, streams, staged, origin, phase, weights, plan = args
        block = sum_taps(staged, origin + group, phase, weights, plan)
        if plan.x.phases == 2:
            odd = sum_taps(staged, origin + group, phase + 1, weights, plan)
            store_out(line, 2 * group, interleave_blocks(block, odd), streams)
        else:
            store_out(line, group, block, streams)

    return filter_block
