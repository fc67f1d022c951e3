"""The `apply` of those of mmcv's autograd Functions whose arguments no function of mmops has."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from mmops import ops
from mmops.ops.correlation import Size

__all__ = ["correlate", "leaky_relu_gradients", "psa_mask", "sort_vertices", "sync_batch_norm"]

# The candidates for the vertices of two boxes' overlap are their corners, and then the crossings of sides.
_CORNERS = 8
_MOST_VERTICES = 8


def psa_mask(input: Tensor, psa_type: int, mask_size: Size) -> Tensor:
    return ops.PSAMask("distribute" if psa_type else "collect", mask_size)(input)


def correlate(
    input1: Tensor,
    input2: Tensor,
    kernel_size: Size = 1,
    max_displacement: int = 1,
    stride: Size = 1,
    padding: Size = 1,
    dilation: Size = 1,
    dilation_patch: Size = 1,
) -> Tensor:
    layer = ops.Correlation(kernel_size, max_displacement, stride, padding, dilation, dilation_patch)
    return layer(input1, input2)


def leaky_relu_gradients(
    grad_output: Tensor, out: Tensor, negative_slope: float, scale: float
) -> tuple[Tensor, Tensor]:
    """Return the gradients of the input and the bias of `fused_bias_leakyrelu`, given its result."""
    grad_input = scale * grad_output.where(out > 0, negative_slope * grad_output)
    return grad_input, grad_input.sum([0, *range(2, grad_input.dim())])


def sync_batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
    group: Any,
    group_size: int,
    stats_mode: str,
) -> Tensor:
    """The group knows its own size."""
    layer = ops.SyncBatchNorm(input.shape[1], eps, momentum, group=group, stats_mode=stats_mode)
    state = {"running_mean": running_mean, "running_var": running_var, "weight": weight, "bias": bias}
    given = {name: tensor for name, tensor in state.items() if tensor is not None}
    return torch.func.functional_call(layer.to(input.device), given, (input,))


def sort_vertices(vertices: Tensor, mask: Tensor, num_valid: Tensor) -> Tensor:
    """Order the masked ones of `(B, N, 24, 2)` vertices by their angle about the origin, less any repeats.

    Returns int32 `(B, N, 9)`: their numbers, the first again, and then that of a crossing that is masked out.
    """
    vertices = vertices.detach()
    angles = (torch.atan2(vertices[..., 1], vertices[..., 0]) % math.tau).where(mask, math.inf)
    order = angles.argsort(dim=2, stable=True)
    ring, kept = vertices.take_along_dim(order[..., None], 2), mask.gather(2, order)
    near = 1e-6 * ring.where(kept[..., None], 0).abs().amax((2, 3))[..., None]
    kept[..., 1:] &= ring.diff(dim=2).abs().amax(3) > near
    order = order.gather(2, (~kept).byte().argsort(dim=2, stable=True))[..., : _MOST_VERTICES + 1]
    count = kept.sum(2, keepdim=True).clamp(max=_MOST_VERTICES)
    place = torch.arange(_MOST_VERTICES + 1, device=order.device)
    unused = _CORNERS + mask[..., _CORNERS:].byte().argmin(2, keepdim=True)
    closed = order.where(place < count, order[..., :1])
    return closed.where((place <= count) & (num_valid[..., None] >= 3), unused).int()
