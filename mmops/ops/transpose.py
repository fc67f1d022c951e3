"""Reordering axes together with their names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mmops.layout._containers import Batch, data_of, letters_of, tag
from mmops.layout._functions import for_each_sample
from mmops.layout._letters import UNKNOWN, Order, as_axes, permuted
from mmops.ops import _images

__all__ = ["transpose"]


def transpose(x: Any, order: Order | Sequence[Order]) -> Any:
    """Permute the data and its layout. The result is contiguous, and a view if the memory is so already.

    Args:
        x: A `LayoutTensor`, a `Batch`, a tensor or a NumPy array.
        order: Axis numbers as for `Tensor.permute`, or the layout to get, for which a plain `x` is HW, HWC
            or DHWC. For a `Batch` it may be one order a sample.
    """
    letters = letters_of(x)
    if isinstance(x, Batch):
        if not len(x):
            return Batch([], letters and permuted(letters, as_axes(order, letters)))
        several = isinstance(order, (list, tuple)) and all(isinstance(each, Sequence) for each in order)
        orders = for_each_sample("order", order, len(x)) if several and order else [order] * len(x)
        return Batch([transpose(sample, each) for sample, each in zip(x, orders, strict=True)])
    data = data_of(x)
    axes = as_axes(
        order, _images.image_and_letters("x", x)[1] if isinstance(order, str) else UNKNOWN * data.dim()
    )
    return tag(_images.in_kind(data.permute(axes).contiguous(), x), letters and permuted(letters, axes))
