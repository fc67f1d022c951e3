"""Both deformable convolutions. `_convolution/columns.py` says how the work is laid out."""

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
    Samples,
    Sizes,
    gather_columns,
    groups_of,
    locate,
    rows_in_group,
    slice_at,
)
from mmops.backends.cpu._convolution.gradients import gradients
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import kernel
from mmops.backends.cpu._runtime.memory import ALL_DTYPES, Array, flat
from mmops.backends.cpu._runtime.scratch import clear, indices, scratch
from mmops.backends.cpu._runtime.threads import run_tasks, take
from mmops.backends.cpu._simd import LANES, splat, store
from mmops.backends.cpu._simd.feature_maps import (
    FeatureMaps,
    feature_maps,
    is_channels_last,
    swap_axes,
    write_rows,
)
from mmops.backends.cpu._simd.matmul import add_product_by_rows
from mmops.backends.cpu._simd.matrix import Matrix

# Rows of a block of columns that forward multiplies at once. They stay in the second-level cache.
_DEPTH = 288
_FORMATS = (torch.contiguous_format, torch.channels_last)


@kernel
def _convolve(
    queue: Array,
    output: FeatureMaps,
    input: Array,
    offset: Array,
    mask: Array,
    weight: Array,
    bias: Array,
    s: Sizes,
    length: int,
    slices: int,
) -> None:
    """A task is one tile of one image. `output` has its axes swapped, since a row of `sums` is a channel."""
    tiles, outputs = (s.positions + TILE - 1) // TILE, s.groups * s.group_out
    samples = Samples(indices(s.taps * TILE), scratch(weight, s.taps * PLANES * TILE))
    columns, buffer = scratch(weight, length * s.taps * TILE), scratch(weight, LANES * TILE)
    sums, filter_size = scratch(weight, outputs * TILE), s.group_in * s.taps
    clear(buffer)
    task = take(queue)
    while task < s.images * tiles:
        image, start = task // tiles, task % tiles * TILE
        count = min(s.positions - start, TILE)
        for at in range(0, outputs * TILE, LANES):
            store(sums, at, splat(sums, bias[at // TILE]))
        for number in range(slices):
            channels = slice_at(s, number, length)
            if channels.part == 0:
                locate(
                    samples, offset, mask, s, image * s.deform_groups + channels.deform_group, start, count
                )
            gather_columns(columns, buffer, input, samples, s, image, channels, count)
            first_group, end_group = groups_of(s, channels)
            for group in range(first_group, end_group):
                rows = rows_in_group(s, group, channels)
                target = Matrix(sums, group * s.group_out * TILE, TILE)
                filters = Matrix(weight, group * s.group_out * filter_size + rows.in_filter, filter_size)
                block = Matrix(columns, rows.in_block * TILE, TILE)
                add_product_by_rows(target, filters, block, s.group_out, count, rows.total)
        write_rows(Matrix(sums, 0, TILE), output, image, (0, outputs), (start, start + count))
        task = take(queue)


def _forward(
    input: Tensor, offset: Tensor, mask: Tensor | None, weight: Tensor, bias: Tensor | None, *options: Any
) -> Tensor:
    call = Convolution(input, offset, mask, weight, *options)
    output = memory.empty((len(input), len(weight), *offset.shape[2:]), input.dtype, is_channels_last(input))
    biases = np.zeros(len(weight), call.weight.dtype) if bias is None else flat(bias.to(call.dtype))
    arrays = swap_axes(feature_maps(output)), *call.inputs, call.weight, biases
    run_tasks(_convolve, call.threads, *arrays, call.sizes, *call.slices(-(-_DEPTH // call.sizes.taps)))
    return output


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
    grad_input, grad_offset, _, grad_weight = gradients(
        grad_output, input, offset, None, weight, *options, needs_grad=needed
    )
    return grad_input, grad_offset, grad_weight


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
