"""Both deformable convolutions: Triton samples a chunk of the column matrix, and torch multiplies it.

The products take most of the time, and cuBLAS is tuned for each card and follows torch's TF32 setting.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mmops.backends.cuda import backend
from mmops.backends.cuda._convolution.columns import Columns
from mmops.backends.cuda._runtime.launch import FLOATS, summed_dtype
from mmops.backends.cuda._runtime.sums import Sums, fast_and_exact, largest
from mmops.backends.cuda._runtime.transpose import BOTH_FORMATS, channels_last, in_format_of, planar


def _multiply(left: Tensor, right: Tensor, out: Tensor) -> Tensor:
    """Multiply halves into float32 without rounding the sums, or wider floats as they are."""
    if left.dtype == out.dtype:
        return torch.bmm(left, right, out=out)
    try:
        return torch.bmm(left, right, out.dtype, out=out)
    except RuntimeError:  # Torch refuses on ROCm, below sm_80, and with `allow_fp16_accumulation`.
        return torch.bmm(left.float(), right.float(), out=out)


def _forward(
    input: Tensor, offset: Tensor, mask: Tensor | None, weight: Tensor, bias: Tensor | None, *options: Any
) -> Tensor:
    matrix = Columns(input, offset, mask, weight, *options)
    shape = (input.shape[0], weight.shape[0], *offset.shape[2:])
    output = torch.empty(shape, dtype=input.dtype, device=input.device, memory_format=torch.channels_last)
    filters = matrix.filters.mT
    for start, columns, rows in matrix.chunks(output, input.dtype):
        matrix.sample(columns, start)
        if bias is None:
            torch.bmm(columns, filters, out=rows)
        else:
            torch.baddbmm(bias.view(matrix.groups, 1, -1), columns, filters, out=rows)
    return planar(output) if input.is_contiguous() else output


def _gradient_bound(matrix: Columns, grad_output: Tensor, mask: Tensor | None) -> Tensor:
    """All samples of an image may fall on one pixel. The factor of 2 is for rounding."""
    terms = 2 * matrix.positions * matrix.taps * matrix.filters.shape[1]
    bound = terms * largest(grad_output) * largest(matrix.filters)
    return bound if mask is None else bound * largest(mask)


def _sample_gradients(
    matrix: Columns, upstream: Tensor, input: Tensor, offset: Tensor, mask: Tensor | None, exact: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    sums = Sums(
        input.permute(0, 2, 3, 1).shape, input, _gradient_bound(matrix, upstream, mask) if exact else None
    )
    grad_offset, grad_mask = torch.empty_like(offset), None if mask is None else torch.empty_like(mask)
    for start, buffer, rows in matrix.chunks(upstream, summed_dtype(input)):
        matrix.spread(_multiply(rows, matrix.filters, buffer), start, *sums.tensors, grad_offset, grad_mask)
    return in_format_of(input, sums.total()), grad_offset, grad_mask


def _filter_gradients(matrix: Columns, upstream: Tensor, weight: Tensor) -> Tensor:
    total = weight.new_empty(matrix.filters.shape, dtype=summed_dtype(weight))
    for start, columns, rows in matrix.chunks(upstream, weight.dtype):
        matrix.sample(columns, start)
        if start == 0:
            _multiply(rows.mT, columns, total)
        else:
            total += _multiply(rows.mT, columns, torch.empty_like(total))
    return total.view(len(weight), *weight.shape[2:], -1).permute(0, 3, 1, 2).to(weight.dtype)


def _backward(
    grad_output: Tensor,
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    *options: Any,
    needs_grad: Sequence[bool],
    exact: bool,
) -> list[Tensor | None]:
    matrix = Columns(input, offset, mask, weight, *options)
    upstream = channels_last(grad_output)
    grads: list[Tensor | None] = [None] * 5
    if any(needs_grad[:3]):
        grads[:3] = _sample_gradients(matrix, upstream, input, offset, mask, exact)
    if needs_grad[3]:
        grads[3] = _filter_gradients(matrix, upstream, weight)
    if needs_grad[4]:
        grads[4] = upstream.sum((0, 2, 3))
    return grads


modulated_deform_conv2d = backend.kernel(
    "modulated_deform_conv2d", dtypes=FLOATS, memory_format=BOTH_FORMATS
)(_forward)
fast_and_exact(modulated_deform_conv2d)(_backward)


@backend.kernel("deform_conv2d", dtypes=FLOATS, memory_format=BOTH_FORMATS)
def deform_conv2d(input: Tensor, offset: Tensor, weight: Tensor, *options: Any) -> Tensor:
    return _forward(input, offset, None, weight, None, *options)


@fast_and_exact(deform_conv2d)
def deform_conv2d_backward(
    grad_output: Tensor,
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    *options: Any,
    needs_grad: Sequence[bool],
    exact: bool,
) -> tuple[Tensor | None, ...]:
    needed = (needs_grad[0], needs_grad[1], False, needs_grad[2], False)
    grads = _backward(
        grad_output, input, offset, None, weight, None, *options, needs_grad=needed, exact=exact
    )
    return grads[0], grads[1], grads[3]
