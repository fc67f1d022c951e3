"""Changing a tensor's dtype, memory format and device."""

from __future__ import annotations

import torch
from torch import Tensor


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def memory_format_of(tensor: Tensor) -> torch.memory_format:
    """Return `channels_last` if the tensor is that and is not also contiguous; else `contiguous_format`."""
    if not tensor.is_contiguous() and tensor.is_contiguous(memory_format=torch.channels_last):
        return torch.channels_last
    return torch.contiguous_format


def convert_tensor(
    tensor: Tensor,
    dtype: torch.dtype | None = None,
    memory_format: torch.memory_format | None = None,
    device: torch.device | None = None,
) -> Tensor:
    """Change what is named and differs, in the order that moves the fewest bytes."""
    if device is not None and device != tensor.device:
        # Cross between devices in the narrower dtype, and transpose on the device that is not the host.
        narrows = dtype is not None and dtype.itemsize < tensor.dtype.itemsize
        early_format = None if tensor.device.type == "cpu" else memory_format
        tensor = convert_tensor(tensor, dtype if narrows else None, early_format).to(device)
    if dtype is not None and dtype != tensor.dtype:
        return tensor.to(dtype, memory_format=memory_format or torch.preserve_format)
    if memory_format is None or tensor.is_contiguous(memory_format=memory_format):
        return tensor
    return tensor.contiguous(memory_format=memory_format)
