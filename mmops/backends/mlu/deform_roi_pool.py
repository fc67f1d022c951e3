from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mmops.backends.mlu import backend
from mmops.backends.mlu._limits import DTYPES
from mmops.backends.mlu._pooling import average
from mmops.backends.mlu._pooling.windows import Bins


def _unsupported(
    input: Tensor, rois: Tensor, offset: Tensor | None, output_size: Sequence[int], *_: Any
) -> str | None:
    return average.refusal(input, rois, output_size)


@backend.kernel("deform_roi_pool", dtypes=DTYPES, memory_format=torch.channels_last, unsupported=_unsupported)
def deform_roi_pool(input: Tensor, *rest: Any) -> Tensor:
    *geometry, gamma = rest
    return average.forward(input, Bins(input, *geometry, gamma=gamma))


@deform_roi_pool.backward(deterministic=True, stand_ins=True)
def deform_roi_pool_backward(
    grad_output: Tensor, input: Tensor, *rest: Any, needs_grad: tuple[bool, bool]
) -> tuple[Tensor | None, Tensor | None]:
    *geometry, gamma = rest
    return average.gradients(grad_output, input, Bins(input, *geometry, gamma=gamma), needs_grad)
