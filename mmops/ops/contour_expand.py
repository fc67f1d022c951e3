"""Progressive scale expansion (Wang et al., PSENet, 2019)."""

from __future__ import annotations

from typing import Any

from mmops.ops import _flood
from mmops.ops._checks import as_int

__all__ = ["contour_expand"]


def contour_expand(
    kernel_mask: Any, internal_kernel_label: Any, min_kernel_area: int, kernel_num: int
) -> list[list[int]]:
    """Grow the labels of the smallest kernels through ever larger masks, breadth first.

    Args:
        kernel_mask: `(S, H, W)`, largest first, as a tensor or a NumPy array. The last is not read.
        internal_kernel_label: Integers, `(H, W)`: the components of the smallest mask, and 0 for none.
        min_kernel_area: A label with fewer pixels is erased first.
        kernel_num: The highest label that may occur.

    Returns:
        The `(H, W)` labels, as lists.
    """
    highest = as_int("kernel_num", kernel_num, 0, 2**31 - 1)
    labels = _flood.as_labels("internal_kernel_label", internal_kernel_label, highest, "kernel_num")
    masks = _flood.as_mask("kernel_mask", kernel_mask, ("S", *labels.shape), labels)
    areas = labels.flatten().bincount()
    is_large = areas >= as_int("min_kernel_area", min_kernel_area)
    labels = labels * is_large.index_select(0, labels.flatten()).view(labels.shape)
    for mask in reversed(masks.unbind()[:-1]):
        labels = _flood.flood_within(labels, mask, labels)
    return labels.tolist()
