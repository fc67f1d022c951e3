"""Seeing the same memory as a host tensor and as an MLU tensor.

An MLU tensor is a plain `torch.Tensor`, whose storage points into a host storage and keeps that alive.
So views, `.data =`, Parameters and tracing need no help.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, UntypedStorage

HOST = torch.device("cpu")
# Kernels that only rewrite sizes and strides are the same for every device, so the host's serve.
HOST_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_aten = torch.ops.aten


class _Seed(Tensor):
    """A wrapper subclass is the one way in which Python can make a tensor on any device index."""

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


@functools.cache
def _seed(device: torch.device, dtype: torch.dtype, inference_mode: bool) -> Tensor:
    return Tensor._make_wrapper_subclass(_Seed, (0,), dtype=dtype, device=device)


def _storage_on(device: torch.device, host: UntypedStorage) -> UntypedStorage:
    storage: Any = torch._C._construct_storage_from_data_pointer(host.data_ptr(), device, host.nbytes())
    storage.host = host
    return storage


def _host_storage(storage: Any) -> UntypedStorage:
    return storage.host


def point_at(tensor: Tensor, host: Tensor) -> Tensor:
    """Give an MLU tensor the memory, sizes and strides of a host tensor."""
    storage = _storage_on(tensor.device, host.untyped_storage())
    return _aten.set_.source_Storage_storage_offset.redispatch(
        HOST_KERNEL, tensor, storage, host.storage_offset(), host.shape, host.stride()
    )


def on_device(host: Tensor, device: torch.device) -> Tensor:
    seed = _seed(device, host.dtype, torch.is_inference_mode_enabled())
    return point_at(_aten.view.default.redispatch(HOST_KERNEL, seed, (0,)), host)


def on_host(tensor: Tensor) -> Tensor:
    storage = _host_storage(tensor.untyped_storage())
    empty = torch.empty(0, dtype=tensor.dtype, device=HOST)
    return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def patch_allocations() -> None:
    """Make `copy.deepcopy`, `torch.load` and `new_tensor` work.

    They rely on an allocator and on a current device, which only a backend in C++ can give torch.
    """
    host_clone, host_new_tensor = UntypedStorage.clone, Tensor.new_tensor

    def new_tensor(tensor: Tensor, data: Any, **options: Any) -> Tensor:
        return host_new_tensor(tensor, data, **{**options, "device": options.get("device") or tensor.device})

    def clone(storage: UntypedStorage) -> UntypedStorage:
        if storage.device.type != "mlu":
            return host_clone(storage)
        return _storage_on(storage.device, host_clone(_host_storage(storage)))

    def restore(storage: UntypedStorage, location: str) -> UntypedStorage | None:
        if not location.startswith("mlu"):
            return None
        return _storage_on(torch.get_device_module("mlu").resolve(location), storage)

    Tensor.new_tensor = new_tensor  # type: ignore[method-assign, assignment]
    UntypedStorage.clone = clone  # type: ignore[method-assign, assignment]
    torch.serialization.register_package(0, lambda storage: None, restore)  # type: ignore[arg-type]
