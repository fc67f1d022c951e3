"""Gathering, grouping and interpolating features. In backward a task owns its channels, and adds in order."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._points.clouds import bounds_of
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import Array, flat
from mmops.backends.cpu._runtime.threads import run_tasks, take, thread_count

# Channels that share each load of an index. Of a stack, a task takes a cache line of them.
_TOGETHER, _STACKED_TOGETHER = 4, 16
_WORK_PER_ELEMENT = 8


class _Batch(NamedTuple):
    """Features `(clouds, channels, points)` are read at `positions` places of each cloud."""

    clouds: int
    channels: int
    points: int
    positions: int


class _Stack(NamedTuple):
    """Where each cloud's points and centres start, and then where the last one's end."""

    point_bounds: Array
    centre_bounds: Array
    channels: int
    neighbours: int


@backend.kernel("grouping_operation", dtypes=memory.WIDE_DTYPES)
def grouping_operation(features: Tensor, indices: Tensor, *counts: Tensor | None) -> Tensor:
    grouped = memory.empty((indices.shape[0], features.shape[1], *indices.shape[1:]), features.dtype)
    _group(grouped, features, indices, counts, is_backward=False)
    return grouped


@grouping_operation.backward(deterministic=True, stand_ins=True)
def grouping_backward(
    grad_output: Tensor, features: Tensor, indices: Tensor, *counts: Tensor | None
) -> Tensor:
    grad_features = memory.empty(features.shape, features.dtype)
    _group(grad_output, grad_features, indices, counts, is_backward=True)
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


def _group(
    grouped: Tensor, features: Tensor, indices: Tensor, counts: tuple[Tensor | None, ...], is_backward: bool
) -> None:
    if features.dim() == 3:
        _move(grouped, features, indices, None, is_backward)
        return
    bounds = bounds_of(features.shape, counts[0]), bounds_of(indices.shape, counts[1])
    stack = _Stack(*bounds, features.shape[1], indices.shape[1])
    threads = thread_count(_WORK_PER_ELEMENT * grouped.numel())
    run_tasks(_move_stack, threads, flat(grouped), flat(features), flat(indices.int()), stack, is_backward)


def _move(
    output: Tensor, features: Tensor, indices: Tensor, weight: Tensor | None, is_backward: bool
) -> None:
    clouds, channels, points = features.shape
    batch, table = _Batch(clouds, channels, points, output.numel() // (clouds * channels)), flat(features)
    weights = table[:0] if weight is None else flat(weight.to(features.dtype))
    threads = thread_count(_WORK_PER_ELEMENT * (channels * indices.numel() + is_backward * len(table)))
    run_tasks(_move_batch, threads, flat(output), table, flat(indices.int()), weights, batch, is_backward)


@kernel
def _move_batch(
    queue: Array,
    output: Array,
    table: Array,
    indices: Array,
    weights: Array,
    batch: _Batch,
    is_backward: bool,
) -> None:
    """Read `table` into `output`, or in backward add `output` up into `table`."""
    groups, task = (batch.channels + _TOGETHER - 1) // _TOGETHER, take(queue)
    while task < batch.clouds * groups:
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
        task = take(queue)


@step
def _within(index: int, points: int) -> int:
    """The op has checked the indices. This keeps any that changed since then inside the table."""
    return int(min(np.uintp(index), np.uintp(points - 1)))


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
        point = _within(indices[np.uintp(cloud * positions + position)], points)
        for offset in range(count):
            at, of = np.uintp((first + offset) * positions + position), (first + offset) * points
            if is_backward:
                table[np.uintp(of + point)] += output[at]
            else:
                output[at] = table[np.uintp(of + point)]
    for position in range(positions if len(weights) else 0):
        row = 3 * (cloud * positions + position)
        i, j, k = np.uintp(row), np.uintp(row + 1), np.uintp(row + 2)
        a, b, c = _within(indices[i], points), _within(indices[j], points), _within(indices[k], points)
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


@kernel
def _move_stack(
    queue: Array, grouped: Array, table: Array, indices: Array, stack: _Stack, is_backward: bool
) -> None:
    channels, neighbours = stack.channels, stack.neighbours
    groups, task = (channels + _STACKED_TOGETHER - 1) // _STACKED_TOGETHER, take(queue)
    while task < (len(stack.point_bounds) - 1) * groups:
        cloud, first = task // groups, task % groups * _STACKED_TOGETHER
        end, start = min(first + _STACKED_TOGETHER, channels), stack.point_bounds[cloud]
        points = stack.point_bounds[cloud + 1] - start
        for point in range(start, start + points * is_backward):
            for channel in range(first, end):
                table[np.uintp(point * channels + channel)] = 0
        for centre in range(stack.centre_bounds[cloud], stack.centre_bounds[cloud + 1]):
            for neighbour in range(neighbours):
                row = (start + _within(indices[centre * neighbours + neighbour], points)) * channels
                for channel in range(first, end):
                    at = np.uintp((centre * channels + channel) * neighbours + neighbour)
                    if not is_backward:
                        grouped[at] = table[np.uintp(row + channel)] if points else 0
                    elif points:
                        table[np.uintp(row + channel)] += grouped[at]
        task = take(queue)
