"""Mirroring images, volumes and frame sequences."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from mmops._core.op import Output, feature
from mmops._core.torch_op import TensorOp
from mmops.layout._functions import ANY
from mmops.ops import _images
from mmops.ops._checks import as_bool

__all__ = ["flip"]


def _check(x: Tensor, dims: Sequence[int]) -> None:
    previous = -1
    for dim in dims:
        if not previous < dim < x.dim():
            raise ValueError(
                f"x must have the axes {list(dims)}, which must rise, got shape {tuple(x.shape)}"
            )
        previous = dim


# A kernel gets the numbers of the axes to reverse, rising.
_op = TensorOp(
    "flip",
    tensors=[feature("x", ANY, grad=True, saved=False)],
    options="int[] dims",
    output=Output(ANY, like="x"),
    shape=lambda x, dims: tuple(x.shape),
    check=_check,
)


@_op.function
def flip(
    x: Any,
    horizontal: bool | Sequence[bool] = False,
    vertical: bool | Sequence[bool] = False,
    depthwise: bool | Sequence[bool] = False,
) -> Any:
    """Return a mirrored copy. It takes any dtype, and is differentiable.

    Args:
        x: A `LayoutTensor` or a `Batch`; a plain tensor or NumPy array is HW, HWC or DHWC. For a `Batch`,
            or a layout with an axis N, each option may be one value a sample.
        horizontal: Reverse the axis W.
        vertical: Reverse the axis H.
        depthwise: Reverse the axis D.
    """
    options = (("horizontal", horizontal, "W"), ("vertical", vertical, "H"), ("depthwise", depthwise, "D"))
    data, letters = _images.image_and_letters("x", x)
    flipped = [
        letters[_images.find_axis("x", letters, letter, f"for a {name} flip")]
        for name, wanted, letter in options
        if as_bool(name, wanted)
    ]

    def run(data: Tensor, letters: str) -> Tensor:
        return _op(data, [axis for axis, letter in enumerate(letters) if letter in flipped])

    return _images.in_kind(_images.in_memory_order(data, letters, run), x)
