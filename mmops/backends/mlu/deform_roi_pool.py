from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mmops.backends.mlu import _pooling, backend
from mmops.backends.mlu._tiles import DTYPES
from mmops.backends.mlu._windows import Bins


def _unsupported(
    input: Tensor, rois: Tensor, offset: Tensor | None, output_size: Sequence[int], *_: Any
) -> str | None:
    return _pooling.refusal(input, rois, output_size)


@backend.kernel("deform_roi_pool", dtypes=DTYPES, memory_format=torch.channels_last, unsupported=_unsupported)
def deform_roi_pool(input: Tensor, *rest: Any) -> Tensor:
    *geometry, gamma = rest
    return _pooling.forward(input, Bins(input, *geometry, gamma=gamma))


@deform_roi_pool.backward(deterministic=True)
def deform_roi_pool_backward(
    grad_output: Tensor, input: Tensor, *rest: Any, needs_grad: tuple[bool, bool]
) -> tuple[Tensor | None, Tensor | None]:
    *geometry, gamma = rest
    bins = Bins(input, *geometry, gamma=gamma)
    return (
        _pooling.input_gradient(grad_output, input, bins) if needs_grad[0] else None,
        _pooling.offset_gradient(grad_output, input, bins) if needs_grad[1] else None,
    )
