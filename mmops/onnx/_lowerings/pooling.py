"""Pooling regions of interest."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mmops.onnx._graph import cat
from mmops.onnx._lowering import lowering
from mmops.onnx._lowerings._bilinear import roi_align_node, sample_clamped, stack_broadcast
from mmops.onnx._lowerings._bins import (
    Bins,
    average_bins,
    divide,
    largest_count,
    positions,
    reduce_samples,
    upright_bins,
)
from mmops.onnx._value import Value

_NEXT_TO_NOTHING = 1e-30  # The extent of a curve that has none, and yet has one sample in each bin.


@lowering("roi_align")
def roi_align(
    input: Value,
    rois: Value,
    output_size: Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: str = "avg",
    aligned: bool = True,
) -> Value:
    if pool_mode == "avg" and (input.graph.opset >= 16 or not aligned):
        if sampling_ratio or not aligned:
            return roi_align_node(input, rois, output_size, spatial_scale, sampling_ratio, aligned)
        # An RoI of no size has no samples. One runtime would count fewer than none, and another divide by 0.
        start, end = rois[:, 1:3], rois[:, 3:]
        pooled = roi_align_node(
            input, cat([rois[:, :3], end.maximum(start)], 1), output_size, spatial_scale, 0, True
        )
        return pooled.where(~(end <= start).any(1)[:, None, None, None], 0)
    images, (y, x) = rois[:, 0, None, None], upright_bins(input, rois, output_size, spatial_scale, aligned)
    if pool_mode == "avg":
        return average_bins(input, images, y, x, sampling_ratio)
    # RoiAlign's own maximum is of a sample's four weighted pixels, and not of the samples.
    return reduce_samples(input, images, y, x, sampling_ratio, "max")


@lowering("deform_roi_pool")
def deform_roi_pool(
    input: Value,
    rois: Value,
    offset: Value | None,
    output_size: Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
    gamma: float,
    aligned: bool = True,
) -> Value:
    if offset is None or offset.rank != 4:
        return roi_align(input, rois, output_size, spatial_scale, sampling_ratio)
    y, x = (
        bins._replace(start=bins.start + bins.size * (gamma * count) * offset[:, plane])
        for bins, count, plane in zip(
            upright_bins(input, rois, output_size, spatial_scale, aligned), output_size, (1, 0), strict=True
        )
    )
    return average_bins(input, rois[:, 0, None, None], y, x, sampling_ratio)


@lowering("roi_align_rotated")
def roi_align_rotated(
    input: Value,
    rois: Value,
    output_size: Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
    clockwise: bool,
) -> Value:
    images, *box, angle = rois[:, None, None].unbind(6)
    cx, cy, w, h = (each * spatial_scale for each in box)
    cx, cy, w, h = (cx - 0.5, cy - 0.5, w, h) if aligned else (cx, cy, w.maximum(1), h.maximum(1))
    cos, sin = angle.cos(), (-angle if clockwise else angle).sin()
    height, width = (input.size(axis).to(input.dtype) for axis in (2, 3))

    def side(axis: int, extent: Value, along_x: Value, along_y: Value) -> Bins:
        middle = ((width - 1) / 2 - cx) * along_x + ((height - 1) / 2 - cy) * along_y
        reach = (width + 1) / 2 * along_x.abs() + (height + 1) / 2 * along_y.abs()
        return Bins(*divide(-extent / 2, extent, output_size, axis), middle - reach, middle + reach)

    def turn(v: Value, u: Value) -> tuple[Value, Value]:
        return v * cos - u * sin + cy, v * sin + u * cos + cx

    down, across = side(0, h, sin, cos), side(1, w, cos, -sin)
    return reduce_samples(input, images, down, across, sampling_ratio, "avg", turn)


@lowering("roi_pool")
def roi_pool(input: Value, rois: Value, output_size: Sequence[int], spatial_scale: float) -> Value:
    """MaxRoiPool rounds an RoI before it divides it, so it is given each bin's pixels as an RoI."""
    images, *corners = rois[:, None, None].unbind(5)
    firsts, lasts, filled = [], [], []
    for plane, axis in ((0, 1), (1, 0)):
        start, length = corners[plane] * spatial_scale, input.size(2 + axis).to(input.dtype)
        extent = (corners[plane + 2] + 1) * spatial_scale - start
        size, position = extent / output_size[axis], positions(rois, output_size, axis)
        first = (position * size + start).floor().clamp(0, length)
        end = ((position + 1) * size + start).ceil().clamp(0, length)
        firsts.append(first.minimum(length - 1))
        lasts.append((end - 1).maximum(firsts[-1]))
        filled.append((extent > 0) & (end > first))
    bins = stack_broadcast([images, *firsts, *lasts]).reshape(-1, 5)
    pooled = input.apply("MaxRoiPool", bins, pooled_shape=[1, 1]).reshape(-1, *output_size, input.size(1))
    return pooled.where((filled[0] & filled[1])[..., None], 0).permute(0, 3, 1, 2)


@lowering("bezier_align")
def bezier_align(
    input: Value,
    beziers: Value,
    output_size: Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
) -> Value:
    down, t = (positions(input, output_size, axis) / output_size[axis] for axis in (0, 1))

    def cubic(a: Value, b: Value, c: Value, d: Value) -> Value:
        s = 1 - t
        return s * s * s * a + 3 * t * s * s * b + 3 * t * t * s * c + t * t * t * d

    def side(axis: int) -> Bins:
        points = (beziers[:, None, None, 2 - axis :: 2] * spatial_scale).unbind(8)
        top, bottom = points[:4], points[:3:-1]
        centre = cubic(*bottom) * down + cubic(*top) * (1 - down)
        extent = (top[0] - top[3]).abs().maximum((bottom[0] - bottom[3]).abs())
        size = extent.maximum(_NEXT_TO_NOTHING if aligned else 1) / output_size[axis]
        return Bins(centre - (0.5 if aligned else 0) - 0.5 * size, size, -1, input.size(2 + axis).to(t.dtype))

    return average_bins(input, beziers[:, 0, None, None], side(0), side(1), sampling_ratio)


@lowering("prroi_pool")
def prroi_pool(features: Value, rois: Value, output_size: Sequence[int], spatial_scale: float) -> Value:
    """Between four pixels, the mean over a rectangle is the sample in its middle. A step takes one cell."""
    graph, (images, x1, y1, x2, y2) = features.graph, rois[:, None, None].unbind(5)
    padded, sides, counts = features.pad((1, 1), (1, 1)), [], []
    for axis, (low, high) in enumerate([(y1, y2), (x1, x2)]):
        start, size = divide(low * spatial_scale, (high - low) * spatial_scale, output_size, axis)
        length = features.size(2 + axis).to(features.dtype)
        first, end = start.floor().clamp(-1, length), ((start + size).floor() + 1).clamp(-1, length)
        sides.append((start, size, first))
        counts.append(largest_count(end - first))

    def part_in_cell(number: Value, start: Value, size: Value, first: Value) -> tuple[Value, Value]:
        """Return the middle of a bin's part, on the padded map, and its share of the bin."""
        cell = first + number.to(first.dtype) - start
        low, high = cell.maximum(0), (cell + 1).minimum(size)
        return start + (low + high) / 2 + 1, ((high - low) / size).where(high > low, 0)

    def add_cell(number: Value, total: Value) -> list[Value]:
        y, down = part_in_cell(number // counts[1], *sides[0])
        x, across = part_in_cell(number % counts[1], *sides[1])
        return [total + sample_clamped(padded, images, y, x) * (down * across)[..., None]]

    blank = graph.full([rois.size(0), *output_size, features.size(1)], 0, features.dtype)
    return graph.repeat(counts[0] * counts[1], add_cell, blank)[0].permute(0, 3, 1, 2)


@lowering("pyramid_roi_align")
def pyramid_roi_align(*args: Any) -> Value:
    *levels, rois, offset, output_size, scales, sampling_ratio, aligned, gamma, min_sizes = args
    areas = (rois[:, 3] - rois[:, 1]) * (rois[:, 4] - rois[:, 2])
    level_of_roi = (
        (areas[:, None] >= areas.like([0, *(size * size for size in min_sizes)]))[:, 1:].long().sum(1)
    )
    order, parts = [], []
    for number, scale in enumerate(scales):
        order.append(chosen := level_of_roi.eq(number).nonzero()[0])
        level, options = levels[number], (output_size, scale, sampling_ratio)
        if offset is None or offset.rank != 4:
            parts.append(roi_align(level, rois[chosen], *options, "avg", aligned))
        else:
            parts.append(deform_roi_pool(level, rois[chosen], offset[chosen], *options, gamma, aligned))
    return cat(parts)[cat(order).argsort()]
