"""Which sites of two grids a sparse layer's kernel links."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from mmops.ops._checks import as_choice, as_int

Sizes = int | Sequence[int]

KINDS = ("regular", "submanifold", "transposed")
MOST_AXES = 4
MOST_TAPS = 4096
# Kernels pack a site into an int64, with a whole number of bits for each axis.
MOST_CELLS = 1 << 56
LARGEST_INT32 = (1 << 31) - 1


class Geometry(NamedTuple):
    """Along each axis, tap `t` links the output at `p` to the input at `p * stride - padding + t * dilation`.

    If `kind` is "transposed", inputs and outputs change places in that rule.
    """

    in_shape: list[int]
    out_shape: list[int]
    kernel_size: list[int]
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    kind: str

    @property
    def taps(self) -> int:
        return math.prod(self.kernel_size)


def as_sizes(name: str, value: Any, axes: int, low: int) -> list[int]:
    """Return an int, or a sequence with one for each axis, as a list."""
    if isinstance(value, (np.ndarray, Tensor)):
        value = value.tolist()
    if not isinstance(value, (tuple, list)):
        return [as_int(name, value, low, LARGEST_INT32)] * axes
    if len(value) != axes:
        raise ValueError(f"{name} must be an integer or {axes} of them, got {value!r}")
    return [as_int(name, each, low, LARGEST_INT32) for each in value]


def as_spatial_shape(value: Any) -> list[int]:
    if isinstance(value, (np.ndarray, Tensor)):
        value = value.tolist()
    if not isinstance(value, (tuple, list)) or not 1 <= len(value) <= MOST_AXES:
        raise ValueError(f"spatial_shape must have 1 to {MOST_AXES} sizes, got {value!r}")
    return as_sizes("spatial_shape", value, len(value), 1)


def regular_size(size: int, kernel: int, stride: int, padding: int, dilation: int) -> int:
    return (size + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1


def transposed_size(size: int, kernel: int, stride: int, padding: int, dilation: int) -> int:
    return (size - 1) * stride - 2 * padding + dilation * (kernel - 1) + 1


def geometry_of(
    spatial_shape: Sequence[int],
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    output_padding: Sizes,
    kind: str,
) -> Geometry:
    """Normalise a layer's options. A submanifold layer is centred, whatever its stride and padding."""
    shape, kind = as_spatial_shape(spatial_shape), as_choice("kind", kind, KINDS)
    axes = len(shape)
    kernel, dilation = as_sizes("kernel_size", kernel_size, axes, 1), as_sizes("dilation", dilation, axes, 1)
    if kind == "submanifold":
        return Geometry(shape, shape, kernel, [1] * axes, _centring(kernel, dilation), dilation, kind)
    steps = kernel, as_sizes("stride", stride, axes, 1), as_sizes("padding", padding, axes, 0), dilation
    out_shape = _out_shape(shape, steps, kind)
    if kind == "transposed":
        extra = as_sizes("output_padding", output_padding, axes, 0)
        out_shape = [size + more for size, more in zip(out_shape, extra, strict=True)]
    return Geometry(shape, out_shape, *steps, kind)


def _centring(kernel_size: Sequence[int], dilation: Sequence[int]) -> list[int]:
    return [size // 2 * step for size, step in zip(kernel_size, dilation, strict=True)]


def _out_shape(shape: Sequence[int], steps: Sequence[Sequence[int]], kind: str) -> list[int]:
    size_of = transposed_size if kind == "transposed" else regular_size
    return [size_of(*axis) for axis in zip(shape, *steps, strict=True)]


def check_geometry(geometry: Geometry, batch_size: int) -> None:
    """Raise unless the options agree with each other, and the grids are within the limits."""
    *sizes, kind = geometry  # Older versions of dynamo can't slice a named tuple.
    shape, out_shape, kernel, stride, padding, dilation = [list(each) for each in sizes]
    axes = len(as_spatial_shape(shape))
    is_whole = all(len(each) == axes for each in sizes) and kind in KINDS
    if not is_whole or min(kernel + stride + dilation) < 1 or min([batch_size, *padding]) < 0:
        raise ValueError(f"a batch of {batch_size} and {geometry} describe no convolution")
    if min(out_shape) < 1:
        raise ValueError(
            f"the output grid would be {out_shape}: spatial_shape {shape} is too small for "
            f"kernel_size {kernel}, padding {padding} and dilation {dilation}"
        )
    least = _out_shape(shape, (kernel, stride, padding, dilation), kind)
    if kind == "submanifold":
        agrees = out_shape == shape and stride == [1] * axes and padding == _centring(kernel, dilation)
    elif kind == "transposed":
        agrees = all(size >= low for size, low in zip(out_shape, least, strict=True))
    else:
        agrees = out_shape == least
    if not agrees:
        raise ValueError(f"the output grid does not follow from the other options in {geometry}")
    if geometry.taps > MOST_TAPS:
        raise ValueError(f"kernel_size must have at most {MOST_TAPS} taps, got {kernel}")
    padded = [max(one, other) + 2 * pad for one, other, pad in zip(shape, out_shape, padding, strict=True)]
    if max([batch_size, *padded]) > LARGEST_INT32 or batch_size * math.prod(padded) > MOST_CELLS:
        raise ValueError(
            f"a batch of padded grids must have at most 2^56 cells and sides under 2^31, "
            f"got {batch_size} of {padded}"
        )
