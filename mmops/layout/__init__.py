"""Named axes: `Layout`, and the `LayoutTensor` and `Batch` that carry one through every op."""

from mmops._core.op import Op
from mmops.layout._containers import Batch, LayoutTensor
from mmops.layout._functions import with_layouts_of
from mmops.layout._letters import Layout

__all__ = ["Batch", "Layout", "LayoutTensor"]

Op.wrappers.append(with_layouts_of)
