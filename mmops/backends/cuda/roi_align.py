"""RoIAlign."""

from collections.abc import Sequence

from torch import Tensor

from mmops.backends.cuda._bins import pooling_kernel
from mmops.backends.cuda._pooling import Regions, input_gradient, pool
from mmops.backends.cuda._sums import fast_and_exact


@pooling_kernel("roi_align")
def roi_align(
    input: Tensor,
    rois: Tensor,
    output_size: Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: str,
    aligned: bool,
) -> Tensor:
    regions = Regions(rois, None, spatial_scale, sampling_ratio, int(aligned))
    return pool(input, regions, output_size, pool_mode == "max")


@fast_and_exact(roi_align)
def roi_align_backward(
    grad_output: Tensor,
    input: Tensor,
    rois: Tensor,
    output_size: Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: str,
    aligned: bool,
    *,
    exact: bool,
) -> Tensor:
    regions = Regions(rois, None, spatial_scale, sampling_ratio, int(aligned))
    return input_gradient(grad_output, input, regions, exact, pool_mode == "max")
