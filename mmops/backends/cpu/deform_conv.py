"""Both deformable convolutions. `columns` says how the work is laid out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._convolution.columns import (
    PLANES,
    TILE,
    Convolution,
    Sizes,
    groups_of,
    locate,
    rows_in_group,
    sample_columns,
    span_at,
)
from mmops.backends.cpu._convolution.gradients import gradients
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import kernel
from mmops.backends.cpu._runtime.memory import ALL_DTYPES, Array, flat
from mmops.backends.cpu._runtime.scratch import clear, indices, scratch
from mmops.backends.cpu._runtime.threads import run_tasks, take
from mmops.backends.cpu._simd.matmul import add_product
from mmops.backends.cpu._simd.rows import is_channels_last, write_rows
from mmops.backends.cpu._simd.vectors import LANES, splat, store

# Rows of a block of columns that forward multiplies at once. They fill most of a first-level cache.
_DEPTH = 144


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
    tiles, outputs = (s.positions + TILE - 1) // TILE, s.groups * s.group_out
    cells, table = indices(s.taps * TILE), scratch(weight, s.taps * PLANES * TILE)
    columns, turned = scratch(weight, length * s.taps * TILE), scratch(weight, LANES * TILE)
    sums, filter_size = scratch(weight, outputs * TILE), s.group_in * s.taps
    clear(turned)
    task = take(queue)
    while task < s.images * tiles:
        image, start = task // tiles, task % tiles * TILE
        count = min(s.positions - start, TILE)
        for at in range(0, outputs * TILE, LANES):
            store(sums, at, splat(sums, bias[at // TILE]))
        for number in range(spans):
            deform_group, part, first, end = span_at(s, number, length)
            if part == 0:
                locate(cells, table, offset, mask, s, image * s.deform_groups + deform_group, start, count)
            sample_columns(columns, turned, pixels, cells, table, s, image, (first, end), count)
            first_group, end_group = groups_of(s, first, end)
            for group in range(first_group, end_group):
                in_block, in_filter, rows = rows_in_group(s, group, first, end)
                add_product(
                    sums,
                    (group * s.group_out * TILE, TILE),
                    weight,
                    (group * s.group_out * filter_size + in_filter, filter_size, 1),
                    columns,
                    (in_block * TILE, TILE),
                    (s.group_out, count, rows),
                )
        # A row here is a channel and not a pixel, so the two memory formats change places.
        layout = (s.positions, outputs, not channels_last)
        write_rows(sums, (0, TILE), output, layout, image, (0, outputs), (start, start + count))
        task = take(queue)


def _forward(
    input: Tensor, offset: Tensor, mask: Tensor | None, weight: Tensor, bias: Tensor | None, *options: Any
) -> Tensor:
    call, channels_last = Convolution(input, offset, mask, weight, *options), is_channels_last(input)
    output = memory.empty((len(input), len(weight), *offset.shape[2:]), input.dtype, channels_last)
    biases = np.zeros(len(weight), call.weight.dtype) if bias is None else flat(bias.to(call.dtype))
    spans = call.spans(-(-_DEPTH // call.sizes.taps))
    run_tasks(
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
    grads = gradients(grad_output, input, offset, None, weight, *options, needs_grad=needed)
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
    grads = gradients(grad_output, input, offset, mask, weight, *options, needs_grad=needs_grad[:4])
    return *grads, grad_output.sum((0, 2, 3)) if needs_grad[4] else None
