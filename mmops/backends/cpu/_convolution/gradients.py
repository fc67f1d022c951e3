"""The gradients of both deformable convolutions.

Each slice of channels goes to one thread, which then owns its part of the input's and the weight's gradient:
there are no atomics, and sums keep their order.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from mmops.backends.cpu._convolution.columns import (
    FRACTION_X,
    FRACTION_Y,
    MASK,
    PLANES,
    TILE,
    Convolution,
    Samples,
    Sizes,
    channel_at,
    gather_columns,
    groups_of,
    locate,
    rows_in_group,
    slice_at,
)
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import Array, flat
from mmops.backends.cpu._runtime.scratch import clear, indices, scratch
from mmops.backends.cpu._runtime.threads import run_tasks, take
from mmops.backends.cpu._simd import (
    LANES,
    Real,
    Vector,
    fma,
    lane_sum,
    load,
    load_first,
    splat,
    store,
    whole_vectors,
)
from mmops.backends.cpu._simd.channels_last import as_channels_last
from mmops.backends.cpu._simd.feature_maps import (
    FeatureMaps,
    feature_maps,
    is_channels_last,
    read_rows,
    swap_axes,
    write_rows,
)
from mmops.backends.cpu._simd.matmul import add_product, add_product_by_rows
from mmops.backends.cpu._simd.matrix import Matrix
from mmops.backends.cpu._simd.transpose import transpose_square

# Channels in a slice: more share the work on offsets, and fewer keep more threads busy.
_WIDE_SLICE, _NARROW_SLICE = 64, 32


def gradients(
    grad_output: Tensor,
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    *options: Any,
    needs_grad: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    """Return the gradients of the input, the offset, the mask and the weight."""
    call = Convolution(input, offset, mask, weight, *options)
    grad_input = grad_offset = grad_mask = None
    if any(needs_grad[:3]):
        grad_input, by_sample = _input_and_sample_gradients(call, grad_output, input, weight)
        grad_offset = by_sample[:, :, :2].reshape(offset.shape).to(offset.dtype)
        grad_mask = None if mask is None else by_sample[:, :, 2].to(mask.dtype)
    grad_weight = _weight_gradient(call, grad_output, weight) if needs_grad[3] else None
    return grad_input, grad_offset, grad_mask, grad_weight


def _input_and_sample_gradients(
    call: Convolution, grad_output: Tensor, input: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the input's gradient, and (N, deform_groups * taps, 3, h, w) by y, by x and by the mask."""
    s = call.sizes
    length, slices = call.slices(_WIDE_SLICE)
    if s.images * slices < call.threads:
        length, slices = call.slices(_NARROW_SLICE)
    grad_input = memory.empty(input.shape, input.dtype, is_channels_last(input))
    shape = (slices // s.deform_groups, s.images, s.deform_groups * s.taps, 3, *grad_output.shape[2:])
    parts = memory.empty(shape, call.dtype)
    grads = feature_maps(grad_input), flat(parts), swap_axes(feature_maps(grad_output))
    threads = min(call.threads, s.images * slices)
    by_row = as_channels_last(weight.to(call.dtype).contiguous().view(s.groups, s.group_out, -1, 1))
    run_tasks(_scatter_columns, threads, *grads, *call.inputs, by_row, s, length, slices)
    return grad_input, parts.sum(0) if len(parts) > 1 else parts[0]


def _weight_gradient(call: Convolution, grad_output: Tensor, weight: Tensor) -> Tensor:
    s = call.sizes
    length, slices = call.slices(_NARROW_SLICE)
    splits = -(-call.threads // slices)
    shape = (splits, s.groups, s.group_in * s.taps, -(-s.group_out // LANES) * LANES)
    parts = memory.empty(shape, call.dtype).zero_()
    grads = flat(parts), feature_maps(grad_output)
    run_tasks(_sum_weight_gradient, call.threads, *grads, *call.inputs, s, length, slices, splits)
    sums = parts.sum(0) if splits > 1 else parts[0]
    return sums[..., : s.group_out].mT.reshape(weight.shape).to(weight.dtype)


class _StoredSlice(NamedTuple):
    """Where a slice's channels lie in the input."""

    start: int
    pixel_stride: int
    vector_stride: int
    channels: int


@step
def _scatter_to_corner(
    sums: Array, input: Array, stored: _StoredSlice, pixel: int, grads: Array, at: int, weight: Real
) -> Vector:
    """Add `weight` times a sample's gradients, from `grads[at]`, to those of a pixel.

    Return a vector whose lanes add up to the dot product of these gradients with that pixel.
    """
    source, products = stored.start + pixel * stored.pixel_stride, splat(grads, 0)
    target = pixel * whole_vectors(stored.channels)
    for channel in range(0, stored.channels, LANES):
        grad = load(grads, at + channel)
        products = fma(grad, load_first(input, source, stored.channels - channel), products)
        store(sums, target + channel, fma(grad, weight, load(sums, target + channel)))
        source += stored.vector_stride
    return products


@step
def _scatter_tap(
    sums: Array,
    grad_samples: Array,
    input: Array,
    stored: _StoredSlice,
    grads: Array,
    samples: Samples,
    s: Sizes,
    tap: int,
    count: int,
) -> None:
    """Scatter one tap's `grads`, a row of channels for each position, and differentiate its samples."""
    one, stride = grads.dtype.type(1), whole_vectors(stored.channels)
    for n in range(count):
        corner, entry = samples.corners[tap * TILE + n], samples.weights[tap * PLANES * TILE + n :]
        top, bottom, at = corner >> 4, (corner >> 4) + s.width, n * stride
        a = b = c = d = splat(grads, 0)
        if corner & 1:
            a = _scatter_to_corner(sums, input, stored, top, grads, at, entry[0])
        if corner & 2:
            b = _scatter_to_corner(sums, input, stored, top + 1, grads, at, entry[TILE])
        if corner & 4:
            c = _scatter_to_corner(sums, input, stored, bottom, grads, at, entry[2 * TILE])
        if corner & 8:
            d = _scatter_to_corner(sums, input, stored, bottom + 1, grads, at, entry[3 * TILE])
        down, right, scale = entry[FRACTION_Y * TILE], entry[FRACTION_X * TILE], entry[MASK * TILE]
        upper, lower = fma(b, right, a * (one - right)), fma(d, right, c * (one - right))
        by_y = lane_sum(lower - upper) * scale
        by_x = lane_sum(fma(d - c, down, (b - a) * (one - down))) * scale
        grad_samples[n] = by_y if corner else 0
        grad_samples[s.positions + n] = by_x if corner else 0
        grad_samples[2 * s.positions + n] = lane_sum(fma(lower, down, upper * (one - down)))


@kernel
def _scatter_columns(
    queue: Array,
    grad_input: FeatureMaps,
    grad_samples: Array,
    grad_output: FeatureMaps,
    input: Array,
    offset: Array,
    mask: Array,
    weight: Array,
    s: Sizes,
    length: int,
    slices: int,
) -> None:
    """Multiply out the gradient of each block of columns, and scatter it back to the input (col2im).

    A task is one slice of one image. `grad_output` has its axes swapped, and `grad_samples` is
    (slices of a deform group, N * deform_groups * taps, 3, h * w).
    `weight` is (C * taps, outputs of a group).
    """
    area, outputs, filter_size = s.height * s.width, s.groups * s.group_out, s.group_in * s.taps
    samples = Samples(indices(s.taps * TILE), scratch(weight, s.taps * PLANES * TILE))
    columns, grads = scratch(weight, length * s.taps * TILE), scratch(weight, length * TILE)
    upstream, sums = scratch(weight, outputs * TILE), scratch(weight, area * length)
    vector_stride = LANES * area if s.interleaved == LANES else LANES
    clear(upstream)
    task = take(queue)
    while task < s.images * slices:
        image, channels = task // slices, slice_at(s, task % slices, length)
        deform_group, part, first, end = channels
        field, stride = image * s.deform_groups + deform_group, whole_vectors(end - first)
        stored = _StoredSlice(channel_at(s, image, first), s.interleaved, vector_stride, end - first)
        first_group, end_group = groups_of(s, channels)
        used = first_group * s.group_out, end_group * s.group_out
        clear(sums)
        for start in range(0, s.positions, TILE):
            count = min(s.positions - start, TILE)
            locate(samples, offset, mask, s, field, start, count)
            read_rows(Matrix(upstream, 0, TILE), grad_output, image, used, (start, start + count))
            clear(columns)
            for group in range(first_group, end_group):
                rows = rows_in_group(s, group, channels)
                block = Matrix(columns, rows.in_block * TILE, TILE)
                filters = Matrix(weight, (group * filter_size + rows.in_filter) * s.group_out, s.group_out)
                of_group = Matrix(upstream, (group - first_group) * s.group_out * TILE, TILE)
                add_product_by_rows(block, filters, of_group, rows.total, count, s.group_out)
            for tap in range(s.taps):
                for channel in range(0, stride, LANES):
                    for n in range(0, count, LANES):
                        square = Matrix(columns, (channel * s.taps + tap) * TILE + n, s.taps * TILE)
                        transpose_square(Matrix(grads, n * stride + channel, stride), square)
                at = ((part * s.images * s.deform_groups + field) * s.taps + tap) * 3 * s.positions + start
                _scatter_tap(sums, grad_samples[at:], input, stored, grads, samples, s, tap, count)
        write_rows(Matrix(sums, 0, stride), grad_input, image, (0, area), (first, end))
        task = take(queue)


@kernel
def _sum_weight_gradient(
    queue: Array,
    sums: Array,
    grad_output: FeatureMaps,
    input: Array,
    offset: Array,
    mask: Array,
    s: Sizes,
    length: int,
    slices: int,
    splits: int,
) -> None:
    """A task is one slice and one split of the tiles. `sums` is (splits, C * taps, outputs of a group)."""
    tiles, outputs = (s.positions + TILE - 1) // TILE, s.groups * s.group_out
    # An odd number of vectors, so that the rows do not all fall into a few sets of the cache.
    stride, width = whole_vectors(outputs + LANES) | LANES, whole_vectors(s.group_out)
    samples = Samples(indices(s.taps * TILE), scratch(sums, s.taps * PLANES * TILE))
    columns, buffer = scratch(sums, length * s.taps * TILE), scratch(sums, LANES * TILE)
    upstream = scratch(sums, TILE * stride)
    clear(upstream)
    task = take(queue)
    while task < splits * slices:
        split, channels = task // slices, slice_at(s, task % slices, length)
        first_group, end_group = groups_of(s, channels)
        used = first_group * s.group_out, end_group * s.group_out
        first_row = (split * s.channels + channels.first) * s.taps
        for tile in range(split * s.images * tiles // splits, (split + 1) * s.images * tiles // splits):
            image, start = tile // tiles, tile % tiles * TILE
            count = min(s.positions - start, TILE)
            locate(samples, offset, mask, s, image * s.deform_groups + channels.deform_group, start, count)
            gather_columns(columns, buffer, input, samples, s, image, channels, count)
            read_rows(Matrix(upstream, 0, stride), grad_output, image, (start, start + count), used)
            for group in range(first_group, end_group):
                rows = rows_in_group(s, group, channels)
                target = Matrix(sums, (first_row + rows.in_block) * width, width)
                block = Matrix(columns, rows.in_block * TILE, TILE)
                of_group = Matrix(upstream, (group - first_group) * s.group_out, stride)
                add_product(target, block, of_group, rows.total, s.group_out, count)
        task = take(queue)
