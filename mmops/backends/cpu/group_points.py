"""Gathering, grouping and interpolating features. In backward a task owns its channels, and adds in order."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._points.clouds import within
from mmops.backends.cpu._points.stacked_groups import group_stack, group_stack_backward
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import Array, flat
from mmops.backends.cpu._runtime.scratch import clear, scratch
from mmops.backends.cpu._runtime.scratch import indices as scratch_indices
from mmops.backends.cpu._runtime.threads import run_parts, run_tasks, take, thread_count
from mmops.backends.cpu._simd import LANES, load, prefetch, splat, store
from mmops.backends.cpu._simd.feature_maps import FeatureMaps, read_rows, write_rows
from mmops.backends.cpu._simd.matrix import Matrix
from mmops.backends.cpu._simd.streaming import copy_out, finish_streaming, is_worth_streaming
from mmops.backends.cpu._simd.transpose import transpose_square

_TOGETHER = 3  # Channels that share each load of an index: x, y and z.
_WORK_PER_ELEMENT = 8
_RUN = LANES * LANES  # Positions that are copied together. Forward is quicker with half as many.
_POSITIONS_PER_PREFETCH = 64


class _Batch(NamedTuple):
    """Features `(clouds, channels, points)` are read at `positions` places of each cloud."""

    clouds: int
    channels: int
    points: int
    positions: int


@backend.kernel("grouping_operation", dtypes=memory.WIDE_DTYPES)
def grouping_operation(features: Tensor, indices: Tensor, *counts: Tensor | None) -> Tensor:
    grouped = memory.empty((indices.shape[0], features.shape[1], *indices.shape[1:]), features.dtype)
    if features.dim() == 3:
        _move(grouped, features, indices, None, is_backward=False)
    else:
        group_stack(grouped, features, indices, counts)
    return grouped


@grouping_operation.backward(deterministic=True, stand_ins=True)
def grouping_backward(
    grad_output: Tensor, features: Tensor, indices: Tensor, *counts: Tensor | None
) -> Tensor:
    grad_features = memory.empty(features.shape, features.dtype)
    if features.dim() == 3:
        _move(grad_output, grad_features, indices, None, is_backward=True)
    else:
        group_stack_backward(grad_output, grad_features, indices, counts)
    return grad_features


gather_points = backend.kernel("gather_points", dtypes=memory.WIDE_DTYPES)(grouping_operation.function)
gather_points.backward(deterministic=True, stand_ins=True)(grouping_backward)


@backend.kernel("three_interpolate", dtypes=memory.WIDE_DTYPES)
def three_interpolate(features: Tensor, indices: Tensor, weight: Tensor) -> Tensor:
    output = memory.empty((*features.shape[:2], indices.shape[1]), features.dtype)
    _move(output, features, indices, weight, is_backward=False)
    return output


@three_interpolate.backward(deterministic=True, stand_ins=True)
def three_interpolate_backward(
    grad_output: Tensor, features: Tensor, indices: Tensor, weight: Tensor
) -> Tensor:
    grad_features = memory.empty(features.shape, features.dtype)
    _move(grad_output, grad_features, indices, weight, is_backward=True)
    return grad_features


def _move(
    output: Tensor, features: Tensor, indices: Tensor, weight: Tensor | None, is_backward: bool
) -> None:
    clouds, channels, points = features.shape
    batch, table = _Batch(clouds, channels, points, output.numel() // (clouds * channels)), flat(features)
    weights = table[:0] if weight is None else flat(weight.to(features.dtype))
    threads = thread_count(_WORK_PER_ELEMENT * (channels * indices.numel() + is_backward * len(table)))
    # Vectors need the features transposed, which pays once each point is read about twice.
    is_dense = channels >= LANES and indices.numel() >= 2 * clouds * points
    operands = flat(output), table, flat(indices.int()), weights, batch, is_backward
    if is_dense:
        streams = not is_backward and is_worth_streaming(output) and batch.positions % LANES == 0
        run_tasks(_move_vectors, threads, *operands, streams)
    elif weight is None and batch.positions <= points:
        run_parts(_move_few, threads, clouds * channels, *operands[:3], batch, is_backward)
    else:
        run_parts(_move_batch, threads, clouds * -(-channels // _TOGETHER), *operands)


@kernel
def _move_vectors(
    queue: Array,
    output: Array,
    table: Array,
    indices: Array,
    weights: Array,
    batch: _Batch,
    is_backward: bool,
    streams: bool,
) -> None:
    """Do what `_move_batch` does, with a vector of channels for each point and for a run of positions."""
    clouds, channels, points, positions = batch
    sources = FeatureMaps(table, channels, points, False)
    rows, square = scratch(table, points * LANES), scratch(table, LANES * LANES)
    # Planes are often a power of two apart, and would evict each other while they are transposed.
    staged, run = scratch(table, LANES * _RUN), _RUN if is_backward else _RUN // 2
    groups, task = -(-channels // LANES), take(queue)
    clear(square)
    clear(staged)
    while task < clouds * groups:
        cloud, channel = task // groups, task % groups * LANES
        own, start = (channel, min(channel + LANES, channels)), (cloud * channels + channel) * positions
        clear(rows)
        if not is_backward:
            read_rows(Matrix(rows, 0, LANES), sources, cloud, (0, points), own)
        for first in range(0, positions, run):
            count = min(positions - first, run)
            for plane in range(own[1] - channel if is_backward else 0):
                copy_out(staged, plane * _RUN, output[start + plane * positions + first :], count, False)
            for at in range(0, count, LANES):
                by_position, by_channel = Matrix(square, 0, LANES), Matrix(staged, at, _RUN)
                of, width = cloud * positions + first + at, min(count - at, LANES)
                if is_backward:
                    transpose_square(by_position, by_channel)
                    ahead = start + at // LANES * positions + first + _RUN  # One plane's next run.
                    for one in range(width):
                        prefetch(output, ahead + one * LANES)
                        _move_vector(square, one * LANES, rows, indices, weights, of + one, points, True)
                else:
                    for one in range(width):
                        _move_vector(square, one * LANES, rows, indices, weights, of + one, points, False)
                    transpose_square(by_channel, by_position)
            for plane in range(0 if is_backward else own[1] - channel):
                copy_out(output, start + plane * positions + first, staged[plane * _RUN :], count, streams)
        if is_backward:
            write_rows(Matrix(rows, 0, LANES), sources, cloud, (0, points), own)
        task = take(queue)
    finish_streaming()


@step
def _move_vector(
    run: Array, at: int, rows: Array, indices: Array, weights: Array, of: int, points: int, is_backward: bool
) -> None:
    if not len(weights):
        row = within(indices[np.uintp(of)], points) * LANES
        if is_backward:
            store(rows, row, load(rows, row) + load(run, at))
        else:
            store(run, at, load(rows, row))
        return
    total = splat(rows, -0.0)
    for term in range(3 * of, 3 * of + 3):
        row, weight = within(indices[np.uintp(term)], points) * LANES, weights[np.uintp(term)]
        if is_backward:
            store(rows, row, load(rows, row) + load(run, at) * weight)
        else:
            total += load(rows, row) * weight
    if not is_backward:
        store(run, at, total)


@kernel
def _move_few(
    begin: int, end: int, output: Array, table: Array, indices: Array, batch: _Batch, is_backward: bool
) -> None:
    """With few positions the time goes to memory. So a plane is done alone, while the next is fetched."""
    _, channels, points, positions = batch
    places = scratch_indices(positions)
    for plane in range(begin, end):
        if plane == begin or plane % channels == 0:
            for at in range(positions):
                places[at] = within(indices[plane // channels * positions + at], points)
        row, values, fetched = output[plane * positions :], table[plane * points : (plane + 1) * points], 0
        if is_backward:
            clear(values)
        for first in range(0, positions, _POSITIONS_PER_PREFETCH):
            last = min(first + _POSITIONS_PER_PREFETCH, positions)
            while fetched * positions < last * min(points, LANES * positions):  # At most a line for each.
                prefetch(values, points + fetched)
                fetched += LANES
            for at in range(first, last):
                position = np.uintp(at)
                if is_backward:
                    values[np.uintp(places[position])] += row[position]
                else:
                    row[position] = values[np.uintp(places[position])]


@kernel
def _move_batch(
    begin: int,
    end: int,
    output: Array,
    table: Array,
    indices: Array,
    weights: Array,
    batch: _Batch,
    is_backward: bool,
) -> None:
    """Read `table` into `output`, or in backward add `output` up into `table`."""
    groups = -(-batch.channels // _TOGETHER)
    for task in range(begin, end):
        cloud, channel = task // groups, task % groups * _TOGETHER
        plane, count = cloud * batch.channels + channel, min(batch.channels - channel, _TOGETHER)
        if is_backward:
            for at in range(plane * batch.points, (plane + count) * batch.points):
                table[np.uintp(at)] = 0
        if count == _TOGETHER:  # As a constant, the count unrolls the loops over it.
            _move_planes(output, table, indices, weights, batch, cloud, plane, _TOGETHER, is_backward)
        else:
            for one in range(plane, plane + count):
                _move_planes(output, table, indices, weights, batch, cloud, one, 1, is_backward)


@step
def _move_planes(
    output: Array,
    table: Array,
    indices: Array,
    weights: Array,
    batch: _Batch,
    cloud: int,
    first: int,
    count: int,
    is_backward: bool,
) -> None:
    points, positions = batch.points, batch.positions
    for position in range(0 if len(weights) else positions):
        point = within(indices[np.uintp(cloud * positions + position)], points)
        for offset in range(count):
            at, of = np.uintp((first + offset) * positions + position), (first + offset) * points
            if is_backward:
                table[np.uintp(of + point)] += output[at]
            else:
                output[at] = table[np.uintp(of + point)]
    for position in range(positions if len(weights) else 0):
        row = 3 * (cloud * positions + position)
        i, j, k = np.uintp(row), np.uintp(row + 1), np.uintp(row + 2)
        a, b, c = within(indices[i], points), within(indices[j], points), within(indices[k], points)
        of_a, of_b, of_c = weights[i], weights[j], weights[k]
        for offset in range(count):
            at, of = np.uintp((first + offset) * positions + position), (first + offset) * points
            i, j, k = np.uintp(of + a), np.uintp(of + b), np.uintp(of + c)
            if is_backward:
                gradient = output[at]
                table[i] += gradient * of_a
                table[j] += gradient * of_b
                table[k] += gradient * of_c
            else:
                output[at] = table[i] * of_a + table[j] * of_b + table[k] * of_c
