"""The convolutions that StyleGAN's code calls. They are torch's own, which have second derivatives."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from mmops.layout._functions import takes_layouts

__all__ = ["conv2d", "conv_transpose2d", "no_weight_gradients"]

Size = int | Sequence[int]


@takes_layouts("NCHW", input="NCHW", weight="????", bias="?")
def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """The same as `torch.nn.functional.conv2d`."""
    return F.conv2d(input, weight, bias, stride, padding, dilation, groups)


@takes_layouts("NCHW", input="NCHW", weight="????", bias="?")
def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
) -> Tensor:
    """The same as `torch.nn.functional.conv_transpose2d`."""
    return F.conv_transpose2d(input, weight, bias, stride, padding, output_padding, groups, dilation)


def no_weight_gradients(disable: bool = True) -> contextlib.AbstractContextManager[None]:
    """A block around a penalty's `torch.autograd.grad`. Torch skips unwanted gradients there by itself."""
    return contextlib.nullcontext()
