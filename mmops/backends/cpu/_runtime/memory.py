"""Handing tensors to kernels, and allocating for them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mmops.backends.cpu._runtime import pages
from mmops.backends.cpu._runtime.processor import CONVERTS_FLOAT16

Array = Any  # A NumPy array, in Python or in a kernel.

WIDE_DTYPES = (torch.float32, torch.float64)
# For kernels that reach their features through `vectors` alone. Otherwise the dispatcher widens a copy.
ALL_DTYPES = (*WIDE_DTYPES, torch.bfloat16, *[torch.float16] * CONVERTS_FLOAT16)

# Numba has no half floats, so they travel as these integers, which `vectors` converts on load and store.
_HALF_AS = {torch.bfloat16: torch.int16, torch.float16: torch.uint16}
_HOST = torch.device("cpu")


def flat(tensor: Tensor) -> Array:
    """View a contiguous or `channels_last` tensor as a 1-D array, in the order of its memory."""
    if tensor.dtype in _HALF_AS:
        tensor = tensor.detach().view(_HALF_AS[tensor.dtype])
    return tensor.numpy(force=tensor.requires_grad or tensor.is_neg()).ravel("K")


def as_array(tensor: Tensor) -> Array:
    """View a tensor as an array of its shape and strides."""
    return tensor.numpy(force=True)


def to_tensor(array: Array) -> Tensor:
    """Copy an array into a result. The storage of `torch.from_numpy` could not be resized."""
    return torch.from_numpy(array).clone()


def summed_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype is torch.float64 else torch.float32


def empty(
    shape: Sequence[int], dtype: torch.dtype, channels_last: bool = False, sparse: bool = False
) -> Tensor:
    """Allocate on the host. `sparse` says that little of it will be written, too little for huge pages."""
    size = math.prod(shape) * dtype.itemsize
    if size < pages.SMALLEST or sparse or not pages.AVAILABLE:
        memory_format = torch.channels_last if channels_last else None
        return torch.empty(size=shape, dtype=dtype, memory_format=memory_format, device=_HOST)
    tensor = pages.allocate(size, dtype)
    strides = (shape[1] * shape[2] * shape[3], 1, shape[1] * shape[3], shape[1]) if channels_last else ()
    return tensor.as_strided_(shape, strides) if strides else tensor.resize_(shape)
