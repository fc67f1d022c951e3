"""RoIAlign of rotated boxes: the bins of `roi_align`, laid out about the box's centre and then turned."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from mmops.backends.cuda._pooling.align import Sampling, input_gradient, pool
from mmops.backends.cuda._pooling.tiles import Pooling, pooling_kernel
from mmops.backends.cuda._runtime.sums import fast_and_exact


def _sampling(spatial_scale: float, sampling_ratio: int, aligned: bool, clockwise: bool) -> Sampling:
    return Sampling(None, spatial_scale, sampling_ratio, -1.0 if clockwise else 1.0, int(aligned), "turned")


@pooling_kernel("roi_align_rotated")
def roi_align_rotated(input: Tensor, rois: Tensor, output_size: Sequence[int], *options: Any) -> Tensor:
    return pool(Pooling(input, rois, output_size), _sampling(*options))


@fast_and_exact(roi_align_rotated, stand_ins=True)
def roi_align_rotated_backward(
    grad_output: Tensor, input: Tensor, rois: Tensor, output_size: Sequence[int], *options: Any, exact: bool
) -> Tensor:
    pooling = Pooling(input, rois, output_size, backward=True)
    return input_gradient(grad_output, pooling, _sampling(*options), exact)
