from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mmops.backends.mlu import backend
from mmops.backends.mlu._pooling import average
from mmops.backends.mlu._pooling.windows import Bins
from mmops.backends.mlu._tiles import DTYPES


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


@backend.kernel("roi_align", dtypes=DTYPES, memory_format=torch.channels_last, unsupported=_unsupported)
def roi_align(input: Tensor, *rest: Any) -> Tensor:
    return average.forward(input, _bins(input, *rest))


@roi_align.backward(deterministic=True)
def roi_align_backward(grad_output: Tensor, input: Tensor, *rest: Any) -> Tensor:
    return average.input_gradient(grad_output, input, _bins(input, *rest))
