"""Deformable RoI pooling."""

from collections.abc import Sequence

from torch import Tensor

from mmops.backends.cuda._bins import pooling_kernel
from mmops.backends.cuda._pooling import Regions, input_gradient, offset_gradient, pool
from mmops.backends.cuda._sums import fast_and_exact


@pooling_kernel("deform_roi_pool")
def deform_roi_pool(
    input: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    output_size: Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
    gamma: float,
) -> Tensor:
    return pool(input, Regions(rois, offset, spatial_scale, sampling_ratio, gamma=gamma), output_size)


@fast_and_exact(deform_roi_pool)
def deform_roi_pool_backward(
    grad_output: Tensor,
    input: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    output_size: Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
    gamma: float,
    *,
    needs_grad: Sequence[bool],
    exact: bool,
) -> tuple[Tensor | None, Tensor | None]:
    regions = Regions(rois, offset, spatial_scale, sampling_ratio, gamma=gamma)
    return (
        input_gradient(grad_output, input, regions, exact) if needs_grad[0] else None,
        offset_gradient(grad_output, input, regions) if needs_grad[1] else None,
    )
