"""The functions of the extensions `DCNv3` and `DCNv4.ext`, which their callers give no keywords.

After the tensors come eleven numbers: the kernel's size, stride, padding and dilation, each as a height and
a width, then `group`, `group_channels` and `offset_scale`. What only tunes a CUDA launch is ignored.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from mmops.compat.extensions.gradients import gradients
from mmops.ops._checks import check_tensor
from mmops.ops._dcn_window import Window, as_window, dcnv3_as_attention, dcnv4_as_attention
from mmops.ops.dcnv3 import dcnv3
from mmops.ops.dcnv4 import dcnv4

_GEOMETRY = 11


def _window(input: Tensor, options: Sequence[Any], remove_center: bool) -> Window:
    group, group_channels, offset_scale = options[8:_GEOMETRY]
    check_tensor("input", input, ("N", "H", "W", group * group_channels))
    return as_window(
        options[0:2], options[2:4], options[4:6], options[6:8], group, offset_scale, remove_center
    )


def _after_geometry(options: Sequence[Any], *names: str, required: int) -> list[Any]:
    """Return the arguments of these names. Older versions lack those that are not required, which are 0."""
    rest = list(options[_GEOMETRY:])
    if not required <= len(rest) <= len(names):
        raise TypeError(
            f"expected {_GEOMETRY} numbers from kernel_h to offset_scale after the tensors, and then "
            f"{', '.join(names)}; got {len(options)} arguments there"
        )
    return rest + [0] * (len(names) - len(rest))


def dcnv3_forward(input: Tensor, offset: Tensor, mask: Tensor, *options: Any) -> Tensor:
    _, remove_center = _after_geometry(options, "im2col_step", "remove_center", required=1)
    return dcnv3(input, offset, mask, *_window(input, options, remove_center))


def dcnv3_backward(input: Tensor, offset: Tensor, mask: Tensor, *options: Any) -> list[Tensor]:
    names = "grad_output", "im2col_step", "remove_center"
    grad_output, _, remove_center = _after_geometry(options, *names, required=2)
    as_attention = functools.partial(dcnv3_as_attention, window=_window(input, options, remove_center))
    return gradients(as_attention, [input, offset, mask], grad_output)


def dcnv4_forward(input: Tensor, offset_mask: Tensor, *options: Any) -> Tensor:
    names = "im2col_step", "remove_center", "d_stride", "block_thread", "softmax"
    _, remove_center, _, _, softmax = _after_geometry(options, *names, required=2)
    return dcnv4(input, offset_mask, *_window(input, options, remove_center), softmax)


def dcnv4_backward(input: Tensor, offset_mask: Tensor, *options: Any) -> list[Tensor]:
    names = "im2col_step", "grad_output", "remove_center", "d_stride", "block_thread", "softmax"
    _, grad_output, remove_center, _, _, softmax = _after_geometry(options, *names, required=3)
    window = _window(input, options, remove_center)
    as_attention = functools.partial(dcnv4_as_attention, window=window, softmax=softmax)
    return gradients(as_attention, [input, offset_mask], grad_output)


class DCNv4Function:
    """The op under DCNv4's name: call `DCNv4Function.apply`."""

    apply = staticmethod(dcnv4_forward)
