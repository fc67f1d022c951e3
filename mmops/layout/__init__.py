"""Named axes: `Layout`, and the `LayoutTensor` and `Batch` that carry one through every op."""

from mmops._core.layout import Layout
from mmops._core.tagged import Batch, LayoutTensor

__all__ = ["Batch", "Layout", "LayoutTensor"]
