"""Handing tensors to kernels, and allocating for them."""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmops.backends.cpu._runtime import pages
from mmops.backends.cpu._runtime.processor import CONVERTS_FLOAT16

Array = Any  # A NumPy array, in Python or in a kernel.

WIDE_DTYPES = (torch.float32, torch.float64)
# For kernels that reach their features through `vectors` alone. Otherwise the dispatcher widens a copy.
ALL_DTYPES = (*WIDE_DTYPES, torch.bfloat16, *[torch.float16] * CONVERTS_FLOAT16)

_NUMPY_DTYPES = {
    getattr(torch, name): np.dtype(name)
    for name in ("bool", "uint8", "int8", "int16", "int32", "int64", "float32", "float64")
}
# Numba has no half floats, so they travel as these integers, which `_simd` converts on load and store.
_NUMPY_DTYPES |= {torch.bfloat16: np.dtype(np.int16), torch.float16: np.dtype(np.uint16)}
_HOST = torch.device("cpu")


class _Buffer(ctypes.c_char * (sys.maxsize // 2)):  # type: ignore[misc]
    """The memory from a tensor's first element on, which keeps the tensor alive.

    `Tensor.numpy` would forbid resizing its storage for good, and DLPack's arrays are read-only in NumPy 1.
    """

    __slots__ = ("tensor",)


_buffer_at = _Buffer.from_address


def _buffer(tensor: Tensor) -> _Buffer:
    if tensor.is_neg():
        tensor = tensor.resolve_neg()
    address = tensor.data_ptr()
    if not tensor.is_cpu or (not address and tensor.numel()):
        raise RuntimeError(
            f"a tensor of shape {tuple(tensor.shape)} has no memory on the host; was it freed?"
        )
    buffer = _buffer_at(address)
    buffer.tensor = tensor
    return buffer


def flat(tensor: Tensor) -> Array:
    """View a contiguous or `channels_last` tensor as a 1-D array, in the order of its memory."""
    if tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last):
        return np.frombuffer(_buffer(tensor), _NUMPY_DTYPES[tensor.dtype], tensor.numel())
    return as_array(tensor).ravel("K")


def as_array(tensor: Tensor) -> Array:
    """View a tensor as an array of its shape and strides."""
    buffer, dtype = _buffer(tensor), _NUMPY_DTYPES[tensor.dtype]
    strides = None if tensor.is_contiguous() else [each * dtype.itemsize for each in buffer.tensor.stride()]
    return np.ndarray(tensor.shape, dtype, buffer, 0, strides)


def to_tensor(array: Array) -> Tensor:
    """Copy an array into a result. The storage of `torch.from_numpy` could not be resized."""
    return torch.from_numpy(array).clone()


def summed_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype is torch.float64 else torch.float32


def empty(
    shape: Sequence[int], dtype: torch.dtype, channels_last: bool = False, sparse: bool = False
) -> Tensor:
    """Allocate on the host, from kept blocks if it is large.

    `sparse` says that little of it will be written, too little for huge pages.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < pages.SMALLEST or sparse or not pages.available():
        memory_format = torch.channels_last if channels_last else None
        return torch.empty(size=shape, dtype=dtype, memory_format=memory_format, device=_HOST)
    tensor = pages.allocate(size, dtype)
    strides = (shape[1] * shape[2] * shape[3], 1, shape[1] * shape[3], shape[1]) if channels_last else ()
    return tensor.as_strided_(shape, strides) if strides else tensor.resize_(shape)
