"""The gradients of both deformable convolutions.

Each span goes to one thread, which then owns its part of the input's and the weight's gradient: there are no
atomics, and sums keep their order.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from mmops.backends.cpu._convolution.columns import (
    DOWN,
    MASK,
    PLANES,
    RIGHT,
    TILE,
    Convolution,
    Sizes,
    channel_at,
    groups_of,
    locate,
    rows_in_group,
    sample_columns,
    span_at,
)
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import Array, flat
from mmops.backends.cpu._runtime.scratch import clear, indices, scratch
from mmops.backends.cpu._runtime.threads import run_tasks, take
from mmops.backends.cpu._simd.matmul import add_product
from mmops.backends.cpu._simd.rows import is_channels_last, read_rows, write_rows
from mmops.backends.cpu._simd.transposing import transpose_square
from mmops.backends.cpu._simd.vectors import (
    LANES,
    fma,
    lane_sum,
    load,
    load_first,
    splat,
    store,
    whole_vectors,
)

# Channels in a span of backward: more share the work on offsets, and fewer keep more threads busy.
_WIDE_SPAN, _NARROW_SPAN = 64, 32


@step
def _spread_to_corner(
    sums: Array, pixels: Array, at: Any, s: Sizes, pixel: int, grads: Array, grads_at: int, share: float
) -> Any:
    """Add `share` of a sample's gradients to a pixel's, and return their products with that pixel.

    `at` is where the span is stored, the distance between its vectors, and its number of channels.
    """
    source, products = at[0] + pixel * s.interleaved, splat(grads, 0)
    target = pixel * whole_vectors(at[2])
    for channel in range(0, at[2], LANES):
        grad = load(grads, grads_at + channel)
        products = fma(grad, load_first(pixels, source, at[2] - channel), products)
        store(sums, target + channel, fma(grad, share, load(sums, target + channel)))
        source += at[1]
    return products


@kernel
def _input_and_offset_gradients(
    queue: Array,
    grad_input: Array,
    input_channels_last: bool,
    grad_samples: Array,
    grad_output: Array,
    channels_last: bool,
    pixels: Array,
    offset: Array,
    mask: Array,
    weight: Array,
    s: Sizes,
    length: int,
    spans: int,
) -> None:
    """A task is one span of one image. `grad_samples` is (spans of a group, N * groups * taps, 3, h * w)."""
    area, outputs, filter_size = s.height * s.width, s.groups * s.group_out, s.group_in * s.taps
    cells, table = indices(s.taps * TILE), scratch(weight, s.taps * PLANES * TILE)
    columns, grads = scratch(weight, length * s.taps * TILE), scratch(weight, length * TILE)
    upstream, sums = scratch(weight, outputs * TILE), scratch(weight, area * length)
    clear(upstream)
    zero, one = splat(weight, 0), weight.dtype.type(1)
    task = take(queue)
    while task < s.images * spans:
        image = task // spans
        deform_group, part, first, end = span_at(s, task % spans, length)
        maps, stride = image * s.deform_groups + deform_group, whole_vectors(end - first)
        first_group, end_group = groups_of(s, first, end)
        at = (channel_at(s, image, first), LANES * area if s.interleaved == LANES else LANES, end - first)
        clear(sums)
        for start in range(0, s.positions, TILE):
            count = min(s.positions - start, TILE)
            locate(cells, table, offset, mask, s, maps, start, count)
            layout, used = (
                (s.positions, outputs, not channels_last),
                (first_group * s.group_out, end_group * s.group_out),
            )
            read_rows(upstream, (0, TILE), grad_output, layout, image, used, (start, start + count))
            clear(columns)
            for group in range(first_group, end_group):
                in_block, in_filter, rows = rows_in_group(s, group, first, end)
                add_product(
                    columns,
                    (in_block * TILE, TILE),
                    weight,
                    (group * s.group_out * filter_size + in_filter, 1, filter_size),
                    upstream,
                    ((group - first_group) * s.group_out * TILE, TILE),
                    (rows, count, s.group_out),
                )
            for tap in range(s.taps):
                for channel in range(0, stride, LANES):
                    for n in range(0, count, LANES):
                        row = (channel * s.taps + tap) * TILE + n
                        transpose_square(grads, (n * stride + channel, stride), columns, (row, s.taps * TILE))
                plane = ((part * s.images * s.deform_groups + maps) * s.taps + tap) * 3 * s.positions + start
                for n in range(count):
                    cell, entry = cells[tap * TILE + n], table[tap * PLANES * TILE + n :]
                    pixel, row = cell >> 4, n * stride
                    a = b = c = d = zero
                    if cell & 1:
                        a = _spread_to_corner(sums, pixels, at, s, pixel, grads, row, entry[0])
                    if cell & 2:
                        b = _spread_to_corner(sums, pixels, at, s, pixel + 1, grads, row, entry[TILE])
                    if cell & 4:
                        c = _spread_to_corner(
                            sums, pixels, at, s, pixel + s.width, grads, row, entry[2 * TILE]
                        )
                    if cell & 8:
                        d = _spread_to_corner(
                            sums, pixels, at, s, pixel + s.width + 1, grads, row, entry[3 * TILE]
                        )
                    down, right, scale = entry[DOWN * TILE], entry[RIGHT * TILE], entry[MASK * TILE]
                    upper, lower = fma(b, right, a * (one - right)), fma(d, right, c * (one - right))
                    by_y = lane_sum(lower - upper) * scale
                    by_x = lane_sum(fma(d - c, down, (b - a) * (one - down))) * scale
                    result = grad_samples[plane + n :]
                    result[0] = by_y if cell else 0
                    result[s.positions] = by_x if cell else 0
                    result[2 * s.positions] = lane_sum(fma(lower, down, upper * (one - down)))
        write_rows(
            sums,
            (0, stride),
            grad_input,
            (s.channels, area, input_channels_last),
            image,
            (0, area),
            (first, end),
        )
        task = take(queue)


@kernel
def _weight_gradient(
    queue: Array,
    sums: Array,
    grad_output: Array,
    channels_last: bool,
    pixels: Array,
    offset: Array,
    mask: Array,
    s: Sizes,
    length: int,
    spans: int,
    shares: int,
) -> None:
    """A task is one span and one share of the tiles. `sums` is (shares, C * taps, outputs of a group)."""
    tiles, outputs = (s.positions + TILE - 1) // TILE, s.groups * s.group_out
    # An odd number of vectors, so that the rows do not all fall into a few sets of the cache.
    stride, width = whole_vectors(outputs + LANES) | LANES, whole_vectors(s.group_out)
    cells, table = indices(s.taps * TILE), scratch(sums, s.taps * PLANES * TILE)
    columns, turned = scratch(sums, length * s.taps * TILE), scratch(sums, LANES * TILE)
    upstream = scratch(sums, TILE * stride)
    clear(upstream)
    task = take(queue)
    while task < shares * spans:
        share = task // spans
        deform_group, _, first, end = span_at(s, task % spans, length)
        first_group, end_group = groups_of(s, first, end)
        used = (first_group * s.group_out, end_group * s.group_out)
        for tile in range(share * s.images * tiles // shares, (share + 1) * s.images * tiles // shares):
            image, start = tile // tiles, tile % tiles * TILE
            count = min(s.positions - start, TILE)
            locate(cells, table, offset, mask, s, image * s.deform_groups + deform_group, start, count)
            sample_columns(columns, turned, pixels, cells, table, s, image, (first, end), count)
            layout = (outputs, s.positions, channels_last)
            read_rows(upstream, (0, stride), grad_output, layout, image, (start, start + count), used)
            for group in range(first_group, end_group):
                in_block, _, rows = rows_in_group(s, group, first, end)
                add_product(
                    sums,
                    (((share * s.channels + first) * s.taps + in_block) * width, width),
                    columns,
                    (in_block * TILE, TILE, 1),
                    upstream,
                    ((group - first_group) * s.group_out, stride),
                    (rows, s.group_out, count),
                )
        task = take(queue)


def _sample_gradients(call: Convolution, grad_output: Tensor, input: Tensor) -> tuple[Tensor, Tensor]:
    """Return the input's gradient, and (N, deform_groups * taps, 3, h, w) by y, by x and by the mask."""
    s = call.sizes
    length, spans = call.spans(_WIDE_SPAN)
    if s.images * spans < call.threads:
        length, spans = call.spans(_NARROW_SPAN)
    grad_input = memory.empty(input.shape, input.dtype, is_channels_last(input))
    shape = (spans // s.deform_groups, s.images, s.deform_groups * s.taps, 3, *grad_output.shape[2:])
    parts = memory.empty(shape, call.dtype)
    run_tasks(
        _input_and_offset_gradients,
        min(call.threads, s.images * spans),
        *(flat(grad_input), is_channels_last(input), flat(parts)),
        *(flat(grad_output), is_channels_last(grad_output), *call.sampled, call.weight, s, length, spans),
    )
    return grad_input, parts.sum(0) if len(parts) > 1 else parts[0]


def _filter_gradients(call: Convolution, grad_output: Tensor, weight: Tensor) -> Tensor:
    s = call.sizes
    length, spans = call.spans(_NARROW_SPAN)
    shares = -(-call.threads // spans)
    shape = (shares, s.groups, s.group_in * s.taps, -(-s.group_out // LANES) * LANES)
    parts = memory.empty(shape, call.dtype).zero_()
    upstream = flat(grad_output), is_channels_last(grad_output)
    run_tasks(_weight_gradient, call.threads, flat(parts), *upstream, *call.sampled, s, length, spans, shares)
    sums = parts.sum(0) if shares > 1 else parts[0]
    return sums[..., : s.group_out].mT.reshape(weight.shape).to(weight.dtype)


def gradients(
    grad_output: Tensor,
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    *options: Any,
    needs_grad: Sequence[bool],
) -> list[Tensor | None]:
    """Return the gradients of the input, the offset, the mask and the weight."""
    call = Convolution(input, offset, mask, weight, *options)
    grads: list[Tensor | None] = [None] * 4
    if any(needs_grad[:3]):
        grads[0], by_sample = _sample_gradients(call, grad_output, input)
        grads[1] = by_sample[:, :, :2].reshape(offset.shape).to(offset.dtype)
        grads[2] = None if mask is None else by_sample[:, :, 2].to(mask.dtype)
    if needs_grad[3]:
        grads[3] = _filter_gradients(call, grad_output, weight)
    return grads
