"""Dividing RoIs into bins, and pooling those. Each bin, or each sample, is an RoI of its own for RoiAlign."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from mmops.onnx._lowerings._bilinear import average_boxes, sample_clamped
from mmops.onnx._value import Operand, Size, Value


class Bins(NamedTuple):
    """Along one side of the RoIs, which broadcast to `(K, h, w)`. The map lies between `low` and `high`."""

    start: Value
    size: Value
    low: Operand
    high: Value


def positions(like: Value, output_size: Sequence[int], axis: int) -> Value:
    """Number the bins down, as `(h, 1)`, or across."""
    numbers = like.graph.arange(output_size[axis], like.dtype)
    return numbers if axis else numbers[:, None]


def divide(start: Value, extent: Value, output_size: Sequence[int], axis: int) -> tuple[Value, Value]:
    size = extent / output_size[axis]
    return start + positions(start, output_size, axis) * size, size


def upright_bins(
    input: Value, rois: Value, output_size: Sequence[int], spatial_scale: float, aligned: bool
) -> list[Bins]:
    x1, y1, x2, y2 = (rois[:, None, None, 1:] * spatial_scale - (0.5 if aligned else 0)).unbind(4)
    bins = []
    for axis, (start, end) in enumerate([(y1, y2), (x1, x2)]):
        extent = end - start if aligned else (end - start).maximum(1)
        bins.append(Bins(*divide(start, extent, output_size, axis), -1, input.size(2 + axis).to(input.dtype)))
    return bins


def average_bins(input: Value, images: Value, y: Bins, x: Bins, sampling_ratio: int) -> Value:
    if sampling_ratio and input.graph.opset < 16:
        return reduce_samples(input, images, y, x, sampling_ratio, "avg")
    if sampling_ratio:
        starts = [x.start + 0.5, y.start + 0.5]
        corners = [*starts, starts[0] + x.size, starts[1] + y.size]
        return average_boxes(input, images, corners, sampling_ratio, aligned=True).permute(0, 3, 1, 2)
    # A bin under a pixel has one sample, in its middle. RoiAlign widens it, so it starts that much earlier.
    starts = [each.start + (each.size - 1).minimum(0) / 2 for each in (x, y)]
    ends = [_end_of_bin(start, bins.size) for start, bins in zip(starts, (x, y), strict=True)]
    pooled = average_boxes(input, images, [*starts, *ends], 0)
    return pooled.where(((y.size > 0) & (x.size > 0))[..., None], 0).permute(0, 3, 1, 2)


def _end_of_bin(start: Value, size: Value) -> Value:
    """RoiAlign takes `ceil(end - start)` samples. Where rounding would change that, move the end a little."""
    samples, rounding = size.ceil(), 2 * torch.finfo(size.dtype).eps * (start.abs() + size + 1)
    moved = start + size.clamp(samples - 1 + rounding, samples - rounding)
    return (start + size).where((start + size - start).ceil().eq(samples), moved)


class _Samples(NamedTuple):
    """Of a bin's `grid` samples along a side, `near` from number `first` may touch the map."""

    bins: Bins
    grid: Value
    first: Value
    near: Value
    most: Size

    def position(self, number: Value) -> Value:
        return self.bins.start + (self.first + number + 0.5) * self.bins.size / self.grid


def _samples(bins: Bins, sampling_ratio: int) -> _Samples:
    start, size, low, high = bins
    if sampling_ratio:
        return _Samples(
            bins, size.like(sampling_ratio), size.like(0), size.like(sampling_ratio), sampling_ratio
        )
    grid = size.ceil().maximum(0)
    step = (size / grid.maximum(1)).where(grid > 1, 1)
    first = (((low - start) / step).floor() - 2).clamp(0, grid)
    last = (((high - start) / step).ceil() + 2).minimum(grid)
    # Adaptive samples are over half a pixel apart. The cap matters where rounding hides that.
    count = (last - first).clamp(0, 2 * (high - low).ceil() + 10)
    return _Samples(bins, grid.maximum(1), first, count, largest_count(count))


def largest_count(counts: Value) -> Value:
    return counts.reshape(-1).pad((0, 1)).amax(0).long()


def reduce_samples(
    input: Value,
    images: Value,
    down: Bins,
    across: Bins,
    sampling_ratio: int,
    mode: str,
    place: Callable[[Value, Value], tuple[Value, Value]] = lambda y, x: (y, x),
) -> Value:
    """Take one sample of every bin in each step, so that memory does not grow with the largest RoI."""
    rows, columns = _samples(down, sampling_ratio), _samples(across, sampling_ratio)
    neutral = -math.inf if mode == "max" else 0

    def step(number: Value, total: Value) -> list[Value]:
        row, column = (number // columns.most).to(input.dtype), (number % columns.most).to(input.dtype)
        samples = sample_clamped(input, images, *place(rows.position(row), columns.position(column)))
        if not sampling_ratio:
            samples = samples.where(((row < rows.near) & (column < columns.near))[..., None], neutral)
        return [total.maximum(samples) if mode == "max" else total + samples]

    blank = input.graph.full([*(down.start + across.start).shape, input.size(1)], neutral, input.dtype)
    (total,) = input.graph.repeat(rows.most * columns.most, step, blank)
    if mode == "max":
        return total.where((rows.near * columns.near > 0)[..., None], 0).permute(0, 3, 1, 2)
    return (total / rows.grid[..., None] / columns.grid[..., None]).permute(0, 3, 1, 2)
