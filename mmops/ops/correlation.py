"""The cost volume of optical flow (Dosovitskiy et al., FlowNet, 2015)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmops._core.op import Output, feature
from mmops._core.torch_op import TensorOp
from mmops.layout._functions import takes_layouts
from mmops.ops import _exportable
from mmops.ops._checks import as_int, as_pair, check_tensor

__all__ = ["Correlation", "correlation"]

Size = int | Sequence[int]

_MAX_DISPLACEMENT = 128
_MAX_DILATION = 128


def _check(input1: Tensor, input2: Tensor, *_: Any) -> None:
    check_tensor("input1", input1, ("N", "C", "H", "W"))
    check_tensor("input2", input2, input1.shape, beside=input1)


def _options(max_displacement: Any, dilation_patch: Any) -> tuple[int, tuple[int, int]]:
    reach = as_int("max_displacement", max_displacement, 0, _MAX_DISPLACEMENT)
    return reach, as_pair("dilation_patch", dilation_patch, 1, _MAX_DILATION)


_op = TensorOp(
    "correlation",
    tensors=[feature("input1", "NCHW", grad=True), feature("input2", "NCHW", grad=True)],
    options="int max_displacement, int[] dilation_patch",
    output=Output("N??HW", like="input1"),
    shape=lambda maps, _, reach, steps: (maps.shape[0], 2 * reach + 1, 2 * reach + 1, *maps.shape[2:]),
    check=_check,
    check_options=_options,
)


@_op.function
def correlation(
    input1: Tensor, input2: Tensor, max_displacement: int = 1, dilation_patch: Size = 1
) -> Tensor:
    """Return the dot product of each pixel of one map with each pixel around that place in another.

    Args:
        input1: `(N, C, H, W)`.
        input2: The same shape. It is zero outside.
        max_displacement: d, the steps to each side; at most 128.
        dilation_patch: Pixels in a step, an int or `(y, x)`; at most 128.

    Returns:
        `(N, 2d + 1, 2d + 1, H, W)`. In plane `(i, j)`, `input2` is read `i - d` steps down and `j - d` right.
    """
    return _op(input1, input2, *_options(max_displacement, dilation_patch))


def _window_sums(volume: Tensor, axis: int, extent: int, stride: int, dilation: int) -> Tensor:
    if not _exportable.for_onnx():
        return volume.unfold(axis, extent, stride)[..., ::dilation].sum(-1)
    taps = [slice(at, at + 1 - extent or None, stride) for at in range(0, extent, dilation)]
    return torch.stack([volume[(slice(None),) * axis + (tap,)] for tap in taps]).sum(0)


class Correlation(nn.Module):
    """`correlation`, summed over a convolution's window. It gives `(N, 2d + 1, 2d + 1, h, w)`.

    `kernel_size`, `stride`, `padding` and `dilation` describe the window, as for `nn.Conv2d`.
    """

    def __init__(
        self,
        kernel_size: Size = 1,
        max_displacement: int = 1,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        dilation_patch: Size = 1,
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride, self.padding, self.dilation = kernel_size, stride, padding, dilation
        self.max_displacement, self.dilation_patch = max_displacement, dilation_patch
        _options(max_displacement, dilation_patch)
        self._window()

    def _window(self) -> tuple[tuple[int, int], ...]:
        least = {"kernel_size": 1, "stride": 1, "padding": 0, "dilation": 1}
        return tuple([as_pair(name, getattr(self, name), low) for name, low in least.items()])

    @takes_layouts("N??HW", input1="NCHW", input2="NCHW")
    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        size, stride, padding, dilation = self._window()
        volume = correlation(input1, input2, self.max_displacement, self.dilation_patch)
        if size != (1, 1):
            volume = volume.to(torch.promote_types(volume.dtype, torch.float32))
        if padding != (0, 0):
            volume = F.pad(volume, (padding[1], padding[1], padding[0], padding[0]))
        for axis in (0, 1):
            extent = (size[axis] - 1) * dilation[axis] + 1
            if extent > volume.shape[3 + axis]:
                raise ValueError(
                    f"input1 of size {tuple(input1.shape[2:])} with padding {padding} must be no smaller "
                    f"than the kernel of size {size} with dilation {dilation}"
                )
            if size[axis] > 1 or stride[axis] > 1:
                volume = _window_sums(volume, 3 + axis, extent, stride[axis], dilation[axis])
        return volume.to(input1.dtype)

    def extra_repr(self) -> str:
        names = ("kernel_size", "max_displacement", "stride", "padding", "dilation", "dilation_patch")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)
