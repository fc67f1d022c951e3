"""Deformable RoI pooling."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from mmops.backends.cuda._pooling.align import Sampling, input_gradient, offset_gradient, pool
from mmops.backends.cuda._pooling.tiles import Pooling, pooling_kernel
from mmops.backends.cuda._runtime.sums import fast_and_exact


def _sampling(offset: Tensor | None, spatial_scale: float, sampling_ratio: int, gamma: float) -> Sampling:
    return Sampling(offset, spatial_scale, sampling_ratio, gamma, 1, "avg")


@pooling_kernel("deform_roi_pool", tensors=3)
def deform_roi_pool(
    input: Tensor, rois: Tensor, offset: Tensor | None, output_size: Sequence[int], *options: Any
) -> Tensor:
    return pool(Pooling(input, rois, output_size), _sampling(offset, *options))


@fast_and_exact(deform_roi_pool, stand_ins=True)
def deform_roi_pool_backward(
    grad_output: Tensor,
    input: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    output_size: Sequence[int],
    *options: Any,
    needs_grad: Sequence[bool],
    exact: bool,
) -> tuple[Tensor | None, Tensor | None]:
    pooling, sampling = Pooling(input, rois, output_size, backward=True), _sampling(offset, *options)
    grad_output = pooling.arranged(grad_output)
    grad_input = input_gradient(grad_output, pooling, sampling, exact) if needs_grad[0] else None
    if offset is None or not needs_grad[1]:
        return grad_input, None
    return grad_input, offset_gradient(grad_output, offset, pooling, sampling)
