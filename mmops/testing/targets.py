"""The backends and devices that tests can run on."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from mmops import _versions
from mmops._core import registry
from mmops._core.op import dtype_name
from mmops._core.registry import Backend


def devices() -> list[torch.device]:
    """Return the host, then each device present of every type that has a backend or is the accelerator."""
    types = [*(backend.device_type for backend in registry.list_backends()), _versions.accelerator_type()]
    return [device for each in dict.fromkeys(["cpu", *types]) if each for device in _devices_of_type(each)]


def devices_for(backend: Backend) -> list[torch.device]:
    """Return the last device of each type that `backend` serves, since device 0 hides more faults."""
    if backend.emulated_on:
        return [torch.device(backend.emulated_on)]
    served = [device for device in devices() if backend.device_type in (None, device.type)]
    return list({device.type: device for device in served}.values())


def why_absent(backend: Backend) -> str | None:
    """Return why `backend` can't be tested on this machine, or None."""
    reason = backend.why_unavailable()
    return reason or (None if devices_for(backend) else f"torch finds no {backend.device_type} device")


def why_lacking(device: torch.device, dtype: torch.dtype) -> str | None:
    """Return why `device` can't compute in `dtype`, or None."""

    def doubled(dtype: torch.dtype) -> torch.Tensor:
        ones = torch.ones(2, dtype=dtype).to(device)
        return ones + ones

    lack = f"{device.type} has no {dtype_name(dtype)}"
    try:
        given = doubled(dtype).dtype
    except (TypeError, RuntimeError) as error:
        doubled(torch.float32)  # A device that an earlier kernel has crashed must fail, and not be excused.
        return f"{lack} ({' '.join(str(error).split())})"
    return None if given == dtype else f"{lack} (it gives {dtype_name(given)} instead)"


def _devices_of_type(device_type: str) -> list[torch.device]:
    if device_type == "cpu":
        return [torch.device("cpu")]
    module = getattr(torch, device_type, None)
    count = module.device_count() if module is not None and module.is_available() else 0
    return [torch.device(device_type, number) for number in range(count)]


@contextlib.contextmanager
def temporary_backend(backend: Backend) -> Iterator[Backend]:
    """Register a backend for the length of a `with` block."""
    registry.register_backend(backend)
    try:
        yield backend
    finally:
        registry.unregister_backend(backend.name)
