"""Both deformable convolutions, by Cambricon's kernel. It takes one dtype, and offsets need float32."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmops.backends.mlu import _vendor, backend
from mmops.backends.mlu._limits import too_large


def _unsupported(input: Tensor, offset: Tensor, *_: Any) -> str | None:
    if not (_vendor.has_kernel("deform_conv2d") and _vendor.has_kernel("_deform_conv2d_backward")):
        return "needs torchvision, for whose deform_conv2d torch_mlu has a kernel"
    return too_large(input=input.numel(), offset=offset.numel())


class _Call(NamedTuple):
    """The kernel's arguments; which offsets reach the map; and a 0 for each sample, NaN if not finite."""

    arguments: tuple[Any, ...]
    near: Tensor
    spoilt: Tensor


def _prepare(
    input: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    deform_groups: int,
) -> _Call:
    """Move each sample that misses the map to (-2, -2), so that the closed kernel sees only tame offsets."""
    kernel_size, out_size = weight.shape[2:], offset.shape[2:]

    def undeformed(axis: int) -> Tensor:
        taps, outputs = (
            torch.arange(size[axis], dtype=offset.dtype, device=offset.device)
            for size in (kernel_size, out_size)
        )
        return taps[:, None] * dilation[axis] + (outputs * stride[axis] - padding[axis])

    base = torch.stack(
        torch.broadcast_tensors(undeformed(0)[:, None, :, None], undeformed(1)[:, None]), dim=2
    )
    moves = offset.view(len(offset), deform_groups, *base.shape)
    y, x = (base + moves).unbind(4)
    near = ((y > -1) & (y < input.shape[2]) & (x > -1) & (x < input.shape[3])).unsqueeze(4).expand_as(moves)
    spoilt = (moves - moves).sum(4).flatten(1, 3)
    tensors = (
        input,
        weight,
        moves.where(near, -2 - base).reshape(offset.shape),
        spoilt + (1 if mask is None else mask),
        weight.new_zeros(len(weight)) if bias is None else bias,
    )
    options = (*stride, *padding, *dilation, groups, deform_groups, True)
    return _Call((*tensors, *options), near.reshape(offset.shape), spoilt)


@backend.kernel(
    "modulated_deform_conv2d",
    dtypes=torch.float32,
    memory_format=torch.channels_last,
    unsupported=_unsupported,
)
def modulated_deform_conv2d(*args: Any) -> Tensor:
    return torch.ops.torchvision.deform_conv2d(*_prepare(*args).arguments)


@modulated_deform_conv2d.backward()
def modulated_deform_conv2d_backward(grad_output: Tensor, *args: Any) -> tuple[Tensor, ...]:
    call = _prepare(*args)
    by_input, by_weight, by_offset, by_mask, by_bias = torch.ops.torchvision._deform_conv2d_backward(
        grad_output, *call.arguments
    )
    return by_input, by_offset.where(call.near, 0), by_mask + call.spoilt, by_weight, by_bias


@backend.kernel(
    "deform_conv2d", dtypes=torch.float32, memory_format=torch.channels_last, unsupported=_unsupported
)
def deform_conv2d(input: Tensor, offset: Tensor, weight: Tensor, *options: Any) -> Tensor:
    return modulated_deform_conv2d(input, offset, None, weight, None, *options)


@deform_conv2d.backward()
def deform_conv2d_backward(
    grad_output: Tensor, input: Tensor, offset: Tensor, weight: Tensor, *options: Any
) -> tuple[Tensor, ...]:
    gradients = modulated_deform_conv2d_backward(grad_output, input, offset, None, weight, None, *options)
    return gradients[0], gradients[1], gradients[3]
