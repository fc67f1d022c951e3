"""RoIAlign."""

from typing import Any

from torch import Tensor

from mmops.backends.cuda._pooling.align import input_gradient, pool
from mmops.backends.cuda._pooling.bins import pooling_kernel
from mmops.backends.cuda._pooling.upright import upright_bins
from mmops.backends.cuda._runtime.sums import fast_and_exact


@pooling_kernel("roi_align")
def roi_align(input: Tensor, rois: Tensor, *options: Any) -> Tensor:
    *sampling, pool_mode, aligned = options
    return pool(input, upright_bins(input, rois, None, *sampling, aligned=aligned), pool_mode)


@fast_and_exact(roi_align)
def roi_align_backward(
    grad_output: Tensor, input: Tensor, rois: Tensor, *options: Any, exact: bool
) -> Tensor:
    *sampling, pool_mode, aligned = options
    table = upright_bins(input, rois, None, *sampling, aligned=aligned)
    return input_gradient(grad_output, input, table, exact, pool_mode)
