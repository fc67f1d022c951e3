"""Conversion between the colour spaces of 8-bit images."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmops._core.op import Output, feature
from mmops._core.torch_op import TensorOp
from mmops.layout._functions import ANY
from mmops.ops import _images
from mmops.ops._checks import as_choice

__all__ = ["convert_color"]

_ONE = 1 << 15
_CHANNELS = {"RGB": 3, "BGR": 3, "GRAY": 1, "YCbCr": 3}
_SPACES = tuple(_CHANNELS)


def _conversions() -> dict[tuple[str, str], tuple[int, ...]]:
    """Compose each pair of spaces through RGB, as affine maps with a last row and column for the bias."""
    rgb, luma = np.eye(4), np.array([0.299, 0.587, 0.114, 0])
    red, _, blue, one = rgb
    ycbcr = np.stack(  # ITU-R BT.601: Y spans 16..235, and Cb and Cr 16..240.
        [
            luma * 219 / 255 + 16 * one,
            (blue - luma) / 1.772 * 224 / 255 + 128 * one,
            (red - luma) / 1.402 * 224 / 255 + 128 * one,
            one,
        ]
    )
    gray = np.stack([np.array([9798, 19235, 3735, 0]) / _ONE, one])  # Luma, rounded as OpenCV has it.
    bgr = rgb[[2, 1, 0, 3]]
    from_rgb = {"RGB": rgb, "BGR": bgr, "GRAY": gray, "YCbCr": ycbcr}
    to_rgb = {"RGB": rgb, "BGR": bgr, "GRAY": np.eye(2)[[0, 0, 0, 1]], "YCbCr": np.linalg.inv(ycbcr)}
    return {
        (source, target): tuple(round(each * _ONE) for each in (forth @ back)[:-1].ravel().tolist())
        for source, back in to_rgb.items()
        for target, forth in from_rgb.items()
    }


_WEIGHTS = _conversions()


def _converted_shape(x: Tensor, dim: int, weights: Sequence[int]) -> tuple[int, ...]:
    shape = list(x.shape)
    shape[dim] = len(weights) // (shape[dim] + 1)
    return tuple(shape)


def _check(x: Tensor, dim: int, weights: Sequence[int]) -> None:
    if x.dtype != torch.uint8:
        raise TypeError(f"x must have dtype uint8 for a colour conversion, got {x.dtype}")
    # There are 1 or 3 channels on either side.
    channels = {2: 1, 6: 1, 4: 3, 12: 3}.get(len(weights))
    if channels is None:
        raise ValueError(f"weights must have 2, 4, 6 or 12 members, got {len(weights)}")
    if not 0 <= dim < x.dim() or x.shape[dim] != channels:
        raise ValueError(f"x must have an axis C of size {channels} at {dim}, got shape {tuple(x.shape)}")


# For each output channel along `dim`, `weights` has one for each input channel and then a bias, in units of
# 2**-15. A kernel sums in int32, adds 2**14, shifts right by 15 and clamps, so all agree in every bit.
_op = TensorOp(
    "convert_color",
    tensors=[feature("x", ANY)],
    options="int dim, int[] weights",
    output=Output(ANY, like="x"),
    shape=_converted_shape,
    check=_check,
)


@_op.function
def convert_color(x: Any, source: str | Sequence[str], target: str | Sequence[str]) -> Any:
    """Return a uint8 image in another colour space. Gray keeps an axis C of size 1.

    Args:
        x: A `LayoutTensor` or a `Batch` with an axis C; a plain tensor or NumPy array is HWC or DHWC. For a
            `Batch`, or a layout with an axis N, each option may be one value a sample.
        source: "RGB", "BGR", "GRAY" or "YCbCr" (BT.601, limited range), in any letter case.
        target: One of the same.
    """
    if type(source) is not str or type(target) is not str or (source, target) not in _WEIGHTS:
        source, target = as_choice("source", source, _SPACES), as_choice("target", target, _SPACES)
    data, letters = _images.image_and_letters("x", x)
    channels = data.shape[_images.find_axis("x", letters, "C", "for a colour conversion")]
    if channels != _CHANNELS[source]:
        raise ValueError(
            f"x must have an axis C of size {_CHANNELS[source]} to be {source}, got {channels} "
            f"in shape {tuple(data.shape)} with layout {letters!r}"
        )

    def run(data: Tensor, letters: str) -> Tensor:
        return _op(data, letters.index("C"), _WEIGHTS[source, target])

    return _images.in_kind(_images.in_memory_order(data, letters, run), x)
