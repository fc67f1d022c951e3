"""Both deformable convolutions, forward and backward.

The column matrix exists only as a block of a few channels by one tile of output positions, which is
multiplied while it is in cache. Sampling runs along channels, which share their bilinear weights. The
products run along positions, so that they read the weight as it is stored and suit groups of any size.

A span is a run of input channels within one deform group. Backward gives each span to one thread, which
then owns its part of the input's and the weight's gradient: there are no atomics, and sums keep their order.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmops.backends.cpu import _memory, _threads, backend
from mmops.backends.cpu._jit import kernel, step
from mmops.backends.cpu._matmul import add_product, transpose_square
from mmops.backends.cpu._memory import ALL_DTYPES, Array, flat, summed_dtype
from mmops.backends.cpu._scratch import clear, indices, scratch
from mmops.backends.cpu._simd import LANES, fma, lane_sum, load, load_first, splat, store
from mmops.backends.cpu._staging import is_channels_last, pixel_rows, read_rows, write_rows
from mmops.backends.cpu._threads import take

# Output positions in a tile.
_TILE = 64
# Rows of a block of columns that forward multiplies at once. They fill most of a first-level cache.
_DEPTH = 144
# Channels in a span of backward: more share the work on offsets, and fewer keep more threads busy.
_WIDE_SPAN, _NARROW_SPAN = 64, 32
# The table of a tile has these planes for each tap, after the four corners' weights times the mask.
_DOWN, _RIGHT, _MASK, _PLANES = 4, 5, 6, 7
_ALL_CORNERS = 0b1111


class Sizes(NamedTuple):
    """A call's sizes, as kernels take them."""

    images: int
    channels: int
    height: int
    width: int
    out_width: int
    positions: int
    kernel_width: int
    taps: int
    stride_y: int
    stride_x: int
    padding_y: int
    padding_x: int
    dilation_y: int
    dilation_x: int
    groups: int
    deform_groups: int
    group_in: int
    group_out: int
    deform_group_in: int
    # The input is stored as (N, C / interleaved, H, W, interleaved).
    interleaved: int


@step
def _whole_vectors(count: int) -> int:
    return (count + LANES - 1) // LANES * LANES


@step
def _span(s: Sizes, number: int, length: int) -> tuple[int, int, int, int]:
    """Return a span's deform group, its number within that, and its first and its end channel."""
    per_group = (s.deform_group_in + length - 1) // length
    group, part = number // per_group, number % per_group
    first = group * s.deform_group_in + part * length
    return group, part, first, min(first + length, (group + 1) * s.deform_group_in)


@step
def _channel_at(s: Sizes, image: int, channel: int) -> int:
    """Return where a channel of an image's first pixel is stored."""
    lane = channel % s.interleaved
    return (image * s.channels + channel - lane) * s.height * s.width + lane


@step
def _locate(
    cells: Array, table: Array, offset: Array, mask: Array, s: Sizes, maps: int, start: int, count: int
) -> None:
    """Find where a tile samples. `maps` is the number of its deform group, counted through all images.

    A cell is the top left pixel's number times 16, plus a bit for each corner that is on the map.
    """
    real = offset.dtype.type
    for tap in range(s.taps):
        tap_y = tap // s.kernel_width * s.dilation_y - s.padding_y
        tap_x = tap % s.kernel_width * s.dilation_x - s.padding_x
        plane, row, column = (maps * s.taps + tap) * s.positions, start // s.out_width, start % s.out_width
        for n in range(count):
            y = real(row * s.stride_y + tap_y) + offset[np.uintp(2 * plane + start + n)]
            x = real(column * s.stride_x + tap_x) + offset[np.uintp(2 * plane + s.positions + start + n)]
            scale = mask[np.uintp(plane + start + n)] if len(mask) else real(1)
            cell, down, right = 0, y - y + (x - x), real(0)  # NaN, if either is not finite.
            if (y > -1) & (y < s.height) & (x > -1) & (x < s.width):
                top, left = np.floor(y), np.floor(x)
                down, right = y - top, x - left
                rows = 0b0011 * (top >= 0) + 0b1100 * (int(top) + 1 < s.height)
                columns = 0b0101 * (left >= 0) + 0b1010 * (int(left) + 1 < s.width)
                cell = (int(top) * s.width + int(left)) * 16 + (rows & columns)
            cells[np.uintp(tap * _TILE + n)] = cell
            entry = table[tap * _PLANES * _TILE + n :]
            upper, lower = (real(1) - down) * scale, down * scale
            entry[0], entry[_TILE] = upper * (real(1) - right), upper * right
            entry[2 * _TILE], entry[3 * _TILE] = lower * (real(1) - right), lower * right
            entry[_DOWN * _TILE], entry[_RIGHT * _TILE], entry[_MASK * _TILE] = down, right, scale
            column += 1
            if column == s.out_width:
                row, column = row + 1, 0


@step
def _interpolate(pixels: Array, at: int, s: Sizes, lanes: int, cell: int, table: Array, entry: int) -> Any:
    """Return one sample of up to a vector of channels. Corners outside the map are never read."""
    upper = at + (cell >> 4) * s.interleaved
    lower = upper + s.width * s.interleaved
    if (cell & _ALL_CORNERS == _ALL_CORNERS) & (lanes == LANES):
        a, b = load(pixels, upper), load(pixels, upper + s.interleaved)
        c, d = load(pixels, lower), load(pixels, lower + s.interleaved)
    else:
        a = load_first(pixels, upper, lanes * (cell & 1))
        b = load_first(pixels, upper + s.interleaved, lanes * (cell >> 1 & 1))
        c = load_first(pixels, lower, lanes * (cell >> 2 & 1))
        d = load_first(pixels, lower + s.interleaved, lanes * (cell >> 3 & 1))
    total = fma(b, table[np.uintp(entry + _TILE)], a * table[np.uintp(entry)])
    return fma(d, table[np.uintp(entry + 3 * _TILE)], fma(c, table[np.uintp(entry + 2 * _TILE)], total))


@step
def _sample_columns(
    columns: Array,
    turned: Array,
    pixels: Array,
    cells: Array,
    table: Array,
    s: Sizes,
    image: int,
    span: Any,
    count: int,
) -> None:
    """Fill a row of `columns` for each channel of a span and each tap, in the weight's order."""
    for channel in range(span[0], span[1], LANES):
        at, lanes = _channel_at(s, image, channel), min(span[1] - channel, LANES)
        for tap in range(s.taps):
            for n in range(count):
                cell, entry = cells[np.uintp(tap * _TILE + n)], tap * _PLANES * _TILE + n
                store(turned, n * LANES, _interpolate(pixels, at, s, lanes, cell, table, entry))
            row = ((channel - span[0]) * s.taps + tap) * _TILE
            for n in range(0, count, LANES):
                transpose_square(columns, (row + n, s.taps * _TILE), turned, (n * LANES, LANES))


@step
def _groups_of(s: Sizes, first: int, end: int) -> tuple[int, int]:
    return first // s.group_in, (end - 1) // s.group_in + 1


@step
def _rows_in_group(s: Sizes, group: int, first: int, end: int) -> tuple[int, int, int]:
    """Of the column rows that a span has in a group: the first in the block and in a filter, and how many."""
    low, high = max(first, group * s.group_in), min(end, (group + 1) * s.group_in)
    return (low - first) * s.taps, (low - group * s.group_in) * s.taps, (high - low) * s.taps


@kernel
def _convolve(
    queue: Array,
    output: Array,
    channels_last: bool,
    pixels: Array,
    offset: Array,
    mask: Array,
    weight: Array,
    bias: Array,
    s: Sizes,
    length: int,
    spans: int,
) -> None:
    """A task is one tile of one image."""
    tiles, outputs = (s.positions + _TILE - 1) // _TILE, s.groups * s.group_out
    cells, table = indices(s.taps * _TILE), scratch(weight, s.taps * _PLANES * _TILE)
    columns, turned = scratch(weight, length * s.taps * _TILE), scratch(weight, LANES * _TILE)
    sums, filter_size = scratch(weight, outputs * _TILE), s.group_in * s.taps
    clear(turned)
    task = take(queue)
    while task < s.images * tiles:
        image, start = task // tiles, task % tiles * _TILE
        count = min(s.positions - start, _TILE)
        for at in range(0, outputs * _TILE, LANES):
            store(sums, at, splat(sums, bias[at // _TILE]))
        for number in range(spans):
            deform_group, part, first, end = _span(s, number, length)
            if part == 0:
                _locate(cells, table, offset, mask, s, image * s.deform_groups + deform_group, start, count)
            _sample_columns(columns, turned, pixels, cells, table, s, image, (first, end), count)
            first_group, end_group = _groups_of(s, first, end)
            for group in range(first_group, end_group):
                in_block, in_filter, rows = _rows_in_group(s, group, first, end)
                add_product(
                    sums,
                    (group * s.group_out * _TILE, _TILE),
                    weight,
                    (group * s.group_out * filter_size + in_filter, filter_size, 1),
                    columns,
                    (in_block * _TILE, _TILE),
                    (s.group_out, count, rows),
                )
        # A row here is a channel and not a pixel, so the two memory formats change places.
        layout = (s.positions, outputs, not channels_last)
        write_rows(sums, _TILE, output, layout, image, (0, outputs), (start, start + count))
        task = take(queue)


@step
def _spread_to_corner(
    sums: Array, pixels: Array, at: Any, s: Sizes, pixel: int, grads: Array, grads_at: int, share: float
) -> Any:
    """Add `share` of a sample's gradients to a pixel's, and return their products with that pixel.

    `at` is where the span is stored, the distance between its vectors, and its number of channels.
    """
    source, products = at[0] + pixel * s.interleaved, splat(grads, 0)
    target = pixel * _whole_vectors(at[2])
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
    cells, table = indices(s.taps * _TILE), scratch(weight, s.taps * _PLANES * _TILE)
    columns, grads = scratch(weight, length * s.taps * _TILE), scratch(weight, length * _TILE)
    upstream, sums = scratch(weight, outputs * _TILE), scratch(weight, area * length)
    clear(upstream)
    zero, one = splat(weight, 0), weight.dtype.type(1)
    task = take(queue)
    while task < s.images * spans:
        image = task // spans
        deform_group, part, first, end = _span(s, task % spans, length)
        maps, stride = image * s.deform_groups + deform_group, _whole_vectors(end - first)
        first_group, end_group = _groups_of(s, first, end)
        at = (_channel_at(s, image, first), LANES * area if s.interleaved == LANES else LANES, end - first)
        clear(sums)
        for start in range(0, s.positions, _TILE):
            count = min(s.positions - start, _TILE)
            _locate(cells, table, offset, mask, s, maps, start, count)
            layout, used = (
                (s.positions, outputs, not channels_last),
                (first_group * s.group_out, end_group * s.group_out),
            )
            read_rows(upstream, _TILE, grad_output, layout, image, used, (start, start + count))
            clear(columns)
            for group in range(first_group, end_group):
                in_block, in_filter, rows = _rows_in_group(s, group, first, end)
                add_product(
                    columns,
                    (in_block * _TILE, _TILE),
                    weight,
                    (group * s.group_out * filter_size + in_filter, 1, filter_size),
                    upstream,
                    ((group - first_group) * s.group_out * _TILE, _TILE),
                    (rows, count, s.group_out),
                )
            for tap in range(s.taps):
                for channel in range(0, stride, LANES):
                    for n in range(0, count, LANES):
                        row = (channel * s.taps + tap) * _TILE + n
                        transpose_square(
                            grads, (n * stride + channel, stride), columns, (row, s.taps * _TILE)
                        )
                plane = ((part * s.images * s.deform_groups + maps) * s.taps + tap) * 3 * s.positions + start
                for n in range(count):
                    cell, entry = cells[tap * _TILE + n], table[tap * _PLANES * _TILE + n :]
                    pixel, row = cell >> 4, n * stride
                    a = b = c = d = zero
                    if cell & 1:
                        a = _spread_to_corner(sums, pixels, at, s, pixel, grads, row, entry[0])
                    if cell & 2:
                        b = _spread_to_corner(sums, pixels, at, s, pixel + 1, grads, row, entry[_TILE])
                    if cell & 4:
                        c = _spread_to_corner(
                            sums, pixels, at, s, pixel + s.width, grads, row, entry[2 * _TILE]
                        )
                    if cell & 8:
                        d = _spread_to_corner(
                            sums, pixels, at, s, pixel + s.width + 1, grads, row, entry[3 * _TILE]
                        )
                    down, right, scale = entry[_DOWN * _TILE], entry[_RIGHT * _TILE], entry[_MASK * _TILE]
                    upper, lower = fma(b, right, a * (one - right)), fma(d, right, c * (one - right))
                    by_y = lane_sum(lower - upper) * scale
                    by_x = lane_sum(fma(d - c, down, (b - a) * (one - down))) * scale
                    result = grad_samples[plane + n :]
                    result[0] = by_y if cell else 0
                    result[s.positions] = by_x if cell else 0
                    result[2 * s.positions] = lane_sum(fma(lower, down, upper * (one - down)))
        write_rows(
            sums, stride, grad_input, (s.channels, area, input_channels_last), image, (0, area), (first, end)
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
    tiles, outputs = (s.positions + _TILE - 1) // _TILE, s.groups * s.group_out
    # An odd number of vectors, so that the rows do not all fall into a few sets of the cache.
    stride, width = _whole_vectors(outputs + LANES) | LANES, _whole_vectors(s.group_out)
    cells, table = indices(s.taps * _TILE), scratch(sums, s.taps * _PLANES * _TILE)
    columns, turned = scratch(sums, length * s.taps * _TILE), scratch(sums, LANES * _TILE)
    upstream = scratch(sums, _TILE * stride)
    clear(upstream)
    task = take(queue)
    while task < shares * spans:
        share = task // spans
        deform_group, _, first, end = _span(s, task % spans, length)
        first_group, end_group = _groups_of(s, first, end)
        used = (first_group * s.group_out, end_group * s.group_out)
        for tile in range(share * s.images * tiles // shares, (share + 1) * s.images * tiles // shares):
            image, start = tile // tiles, tile % tiles * _TILE
            count = min(s.positions - start, _TILE)
            _locate(cells, table, offset, mask, s, image * s.deform_groups + deform_group, start, count)
            _sample_columns(columns, turned, pixels, cells, table, s, image, (first, end), count)
            layout = (outputs, s.positions, channels_last)
            read_rows(upstream, stride, grad_output, layout, image, (start, start + count), used)
            for group in range(first_group, end_group):
                in_block, _, rows = _rows_in_group(s, group, first, end)
                add_product(
                    sums,
                    (((share * s.channels + first) * s.taps + in_block) * width, width),
                    columns,
                    (in_block * _TILE, _TILE, 1),
                    upstream,
                    ((group - first_group) * s.group_out, stride),
                    (rows, s.group_out, count),
                )
        task = take(queue)


class _Call:
    """A call's arguments, as the three kernels take them."""

    def __init__(
        self,
        input: Tensor,
        offset: Tensor,
        mask: Tensor | None,
        weight: Tensor,
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        groups: int,
        deform_groups: int,
    ) -> None:
        images, channels, height, width = input.shape
        per_group = channels // deform_groups
        if is_channels_last(input):
            interleaved, pixels = channels, flat(input)
        else:  # With one vector a pixel, all that a tile samples of a span stays in the first-level cache.
            interleaved = per_group if per_group % LANES else LANES
            pixels = (
                flat(input) if interleaved == 1 else pixel_rows(input.view(-1, interleaved, height, width))
            )
        self.dtype = summed_dtype(input)
        self.sampled = (
            pixels,
            flat(offset),
            flat(torch.empty(0, dtype=self.dtype, device="cpu") if mask is None else mask.to(self.dtype)),
        )
        self.weight = flat(weight.to(self.dtype).contiguous())
        self.sizes = s = Sizes(
            images, channels, height, width, offset.shape[3], offset.shape[2:].numel(), weight.shape[3],
            weight.shape[2:].numel(), stride[0], stride[1], padding[0], padding[1], dilation[0], dilation[1],
            groups, deform_groups, channels // groups, len(weight) // groups, per_group, interleaved,
        )  # fmt: skip
        sampling_cost = 8 * max(channels, LANES * deform_groups)
        self.threads = _threads.thread_count(images * s.positions * (weight.numel() + s.taps * sampling_cost))

    def spans(self, length: int) -> tuple[int, int]:
        """Return the length, in whole vectors, and the number of spans of about `length` channels."""
        length = -(-min(length, self.sizes.deform_group_in) // LANES) * LANES
        return length, self.sizes.deform_groups * -(-self.sizes.deform_group_in // length)


def _forward(
    input: Tensor, offset: Tensor, mask: Tensor | None, weight: Tensor, bias: Tensor | None, *options: Any
) -> Tensor:
    call, channels_last = _Call(input, offset, mask, weight, *options), is_channels_last(input)
    output = _memory.empty((len(input), len(weight), *offset.shape[2:]), input.dtype, channels_last)
    biases = np.zeros(len(weight), call.weight.dtype) if bias is None else flat(bias.to(call.dtype))
    spans = call.spans(-(-_DEPTH // call.sizes.taps))
    _threads.run(
        _convolve,
        call.threads,
        flat(output),
        channels_last,
        *call.sampled,
        call.weight,
        biases,
        call.sizes,
        *spans,
    )
    return output


def _sample_gradients(call: _Call, grad_output: Tensor, input: Tensor) -> tuple[Tensor, Tensor]:
    """Return the input's gradient, and (N, deform_groups * taps, 3, h, w) by y, by x and by the mask."""
    s = call.sizes
    length, spans = call.spans(_WIDE_SPAN)
    if s.images * spans < call.threads:
        length, spans = call.spans(_NARROW_SPAN)
    grad_input = _memory.empty(input.shape, input.dtype, is_channels_last(input))
    shape = (spans // s.deform_groups, s.images, s.deform_groups * s.taps, 3, *grad_output.shape[2:])
    parts = _memory.empty(shape, call.dtype)
    _threads.run(
        _input_and_offset_gradients,
        min(call.threads, s.images * spans),
        *(flat(grad_input), is_channels_last(input), flat(parts)),
        *(flat(grad_output), is_channels_last(grad_output), *call.sampled, call.weight, s, length, spans),
    )
    return grad_input, parts.sum(0) if len(parts) > 1 else parts[0]


def _filter_gradients(call: _Call, grad_output: Tensor, weight: Tensor) -> Tensor:
    s = call.sizes
    length, spans = call.spans(_NARROW_SPAN)
    shares = -(-call.threads // spans)
    shape = (shares, s.groups, s.group_in * s.taps, -(-s.group_out // LANES) * LANES)
    parts = _memory.empty(shape, call.dtype).zero_()
    upstream = flat(grad_output), is_channels_last(grad_output)
    _threads.run(
        _weight_gradient, call.threads, flat(parts), *upstream, *call.sampled, s, length, spans, shares
    )
    sums = parts.sum(0) if shares > 1 else parts[0]
    return sums[..., : s.group_out].mT.reshape(weight.shape).to(weight.dtype)


def _backward(
    grad_output: Tensor,
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    *options: Any,
    needs_grad: Sequence[bool],
) -> list[Tensor | None]:
    """Return the gradients of the input, the offset, the mask and the weight."""
    call = _Call(input, offset, mask, weight, *options)
    grads: list[Tensor | None] = [None] * 4
    if any(needs_grad[:3]):
        grads[0], by_sample = _sample_gradients(call, grad_output, input)
        grads[1] = by_sample[:, :, :2].reshape(offset.shape).to(offset.dtype)
        grads[2] = None if mask is None else by_sample[:, :, 2].to(mask.dtype)
    if needs_grad[3]:
        grads[3] = _filter_gradients(call, grad_output, weight)
    return grads


_FORMATS = (torch.contiguous_format, torch.channels_last)


@backend.kernel("deform_conv2d", dtypes=ALL_DTYPES, memory_format=_FORMATS)
def deform_conv2d(input: Tensor, offset: Tensor, weight: Tensor, *options: Any) -> Tensor:
    return _forward(input, offset, None, weight, None, *options)


@deform_conv2d.backward(deterministic=True)
def deform_conv2d_backward(
    grad_output: Tensor,
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    *options: Any,
    needs_grad: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    needed = (needs_grad[0], needs_grad[1], False, needs_grad[2])
    grads = _backward(grad_output, input, offset, None, weight, *options, needs_grad=needed)
    return grads[0], grads[1], grads[3]


modulated_deform_conv2d = backend.kernel(
    "modulated_deform_conv2d", dtypes=ALL_DTYPES, memory_format=_FORMATS
)(_forward)


@modulated_deform_conv2d.backward(deterministic=True)
def modulated_deform_conv2d_backward(
    grad_output: Tensor,
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *options: Any,
    needs_grad: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    grads = _backward(grad_output, input, offset, mask, weight, *options, needs_grad=needs_grad[:4])
    return *grads, grad_output.sum((0, 2, 3)) if needs_grad[4] else None
