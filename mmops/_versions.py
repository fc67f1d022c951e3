"""What differs between the versions of torch that mmops runs on."""

from __future__ import annotations

from typing import Any

import torch

# Without it, Inductor may hand an op other strides than were traced, and expect the traced result's.
EXACT_STRIDES_TAG = getattr(torch.Tag, "needs_exact_strides", None) or torch.Tag.needs_fixed_stride_order
HOST_WAIT_TAGS = (torch.Tag.cudagraph_unsafe,) if hasattr(torch.Tag, "cudagraph_unsafe") else ()


def is_known(condition: Any) -> bool:
    """Evaluate a condition on sizes. While tracing, one on a size that depends on data is False."""
    if not torch.compiler.is_dynamo_compiling() and not isinstance(condition, torch.SymBool):
        return bool(condition)
    from torch.fx.experimental import symbolic_shapes

    if hasattr(symbolic_shapes, "guard_or_false"):
        return symbolic_shapes.guard_or_false(condition)
    return symbolic_shapes.statically_known_true(condition)
