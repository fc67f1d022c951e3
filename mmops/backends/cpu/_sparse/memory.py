"""Allocating tables and rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mmops.backends.cpu._runtime import memory

# A layer makes several tensors of a few MB, and the faults of fresh pages would be a fifth of its time.
_KEPT_FROM = 1 << 20


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return memory.empty(shape, dtype, kept_from=_KEPT_FROM)
