"""Average RoIAlign: by Cambricon's kernel for ordinary RoIs, and else from windows of pixels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mmops.backends.mlu import _vendor, backend
from mmops.backends.mlu._limits import DTYPES
from mmops.backends.mlu._pooling import average
from mmops.backends.mlu._pooling.windows import Bins


def _unsupported(input: Tensor, rois: Tensor, output_size: Sequence[int], *options: Any) -> str | None:
    _, _, pool_mode, _ = options
    if pool_mode != "avg":
        return f"takes pool_mode 'avg' alone, got {pool_mode!r}"
    return average.refusal(input, rois, output_size)


def _bins(
    input: Tensor,
    rois: Tensor,
    output_size: Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: str,
    aligned: bool,
) -> Bins:
    return Bins(input, rois, None, output_size, spatial_scale, sampling_ratio, aligned=aligned)


def _suits_vendor(
    input: Tensor, rois: Tensor, output_size: Sequence[int], spatial_scale: float, *options: Any
) -> bool:
    """Tell whether every RoI lies on a map. What the closed kernel does with any other is not known."""
    if not (_vendor.has_kernel("roi_align") and _vendor.has_kernel("_roi_align_backward")):
        return False
    (images, _, height, width), aligned = input.shape, options[-1]
    corners = rois[:, 1:] * spatial_scale - (0.5 if aligned else 0.0)
    start, end = corners[:, :2], corners[:, 2:]
    inside = ((start >= -1) & (start <= end)).all(1) & (end[:, 0] <= width) & (end[:, 1] <= height)
    return bool((inside & (rois[:, 0] >= 0) & (rois[:, 0] < images)).all())


@backend.kernel("roi_align", dtypes=DTYPES, memory_format=torch.channels_last, unsupported=_unsupported)
def roi_align(input: Tensor, *rest: Any) -> Tensor:
    if not _suits_vendor(input, *rest):
        return average.forward(input, _bins(input, *rest))
    rois, size, scale, ratio, _, aligned = rest
    # It takes maps and RoIs of one dtype, and RoIs would not survive float16.
    return torch.ops.torchvision.roi_align(input.float(), rois, scale, *size, ratio, aligned).to(input.dtype)


@roi_align.backward(stand_ins=True)
def roi_align_backward(grad_output: Tensor, input: Tensor, *rest: Any) -> Tensor | None:
    if not _suits_vendor(input, *rest):
        return deterministic_backward(grad_output, input, *rest)
    rois, size, scale, ratio, _, aligned = rest
    arguments = (grad_output.float(), rois, scale, *size, *input.shape, ratio, aligned)
    return torch.ops.torchvision._roi_align_backward(*arguments).to(input.dtype)


@roi_align.backward(deterministic=True, stand_ins=True)
def deterministic_backward(grad_output: Tensor, input: Tensor, *rest: Any) -> Tensor | None:
    return average.gradients(grad_output, input, _bins(input, *rest), (True, False))[0]
