"""Deformable RoI pooling."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from mmops.backends.cuda._pooling.align import input_gradient, pool, position_gradient
from mmops.backends.cuda._pooling.bins import pooling_kernel
from mmops.backends.cuda._pooling.upright import upright_bins
from mmops.backends.cuda._runtime.sums import fast_and_exact
from mmops.backends.cuda._runtime.transpose import channels_last


@pooling_kernel("deform_roi_pool")
def deform_roi_pool(input: Tensor, rois: Tensor, offset: Tensor | None, *options: Any) -> Tensor:
    return pool(input, upright_bins(input, rois, offset, *options))


@fast_and_exact(deform_roi_pool)
def deform_roi_pool_backward(
    grad_output: Tensor,
    input: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    *options: Any,
    needs_grad: Sequence[bool],
    exact: bool,
) -> tuple[Tensor | None, Tensor | None]:
    table = upright_bins(input, rois, offset, *options)
    grad_output = channels_last(grad_output)
    grad_input = input_gradient(grad_output, input, table, exact) if needs_grad[0] else None
    if offset is None or not needs_grad[1]:
        return grad_input, None
    _, spatial_scale, _, gamma = options
    corners = rois[:, 1:, None, None] * spatial_scale - 0.5
    pull = (gamma * (corners[:, 2:] - corners[:, :2])).nan_to_num(0, 0, 0)
    return grad_input, (pull * position_gradient(grad_output, input, table).transpose(0, 1)).to(offset.dtype)
