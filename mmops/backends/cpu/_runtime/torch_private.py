"""Letting a storage on memory of our own be resized, as torch's own storages can.

`torch.frombuffer` gives a storage with no allocator that is marked as fixed, and no function changes either.
So the two fields of the C++ object are set here. Their places are not assumed: each is found once, by reading
storages whose state is known. If that fails, torch allocates every result.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from typing import NamedTuple

import torch

from mmops.backends.cpu._runtime.libraries import torch_library

# Less than a `c10::StorageImpl` has in any version.
_BYTES_READ = 88


class Fields(NamedTuple):
    """Offsets into a `c10::StorageImpl`, and the address of torch's allocator for the host."""

    resizable_at: int
    allocator_at: int
    allocator: int


@functools.cache
def storage_fields() -> Fields | None:
    """It needs real tensors, so ask from within a kernel, where no mode fakes them."""
    get_allocator = getattr(torch_library("c10"), "_ZN3c1015GetCPUAllocatorEv", None)
    if get_allocator is None or not hasattr(torch.UntypedStorage, "_cdata"):
        return None
    get_allocator.restype = ctypes.c_void_p
    allocator = get_allocator()
    tensor = torch.empty(1, dtype=torch.uint8, device="cpu")
    view = torch.frombuffer(bytearray(1), dtype=torch.uint8)
    own, borrowed = tensor.untyped_storage(), view.untyped_storage()
    resizable = _read(own)
    tensor.numpy()  # It marks the storage as fixed.
    fixed, foreign = _read(own), _read(borrowed)
    changed = [at for at in range(_BYTES_READ) if resizable[at] != fixed[at]]
    allocator_at = resizable.find(allocator.to_bytes(8, sys.byteorder))
    if len(changed) != 1 or allocator_at < 0:
        return None
    (at,) = changed
    if (resizable[at], fixed[at], foreign[at]) != (1, 0, 0) or any(foreign[allocator_at : allocator_at + 8]):
        return None
    return Fields(at, allocator_at, allocator)


def make_resizable(storage: torch.UntypedStorage) -> None:
    """On `resize_`, torch then moves the data to memory of its own, and releases the buffer."""
    fields = storage_fields()
    assert fields
    ctypes.c_void_p.from_address(storage._cdata + fields.allocator_at).value = fields.allocator
    ctypes.c_bool.from_address(storage._cdata + fields.resizable_at).value = True


def _read(storage: torch.UntypedStorage) -> bytes:
    return ctypes.string_at(storage._cdata, _BYTES_READ)
