"""Reading the ways in which users name devices."""

from __future__ import annotations

import numbers
from collections.abc import Iterable
from typing import Any

import torch

from mmops import _versions

Device = torch.device | str | int
Devices = Iterable[Device] | Device

HOST = torch.device("cpu")


def as_devices(devices: Devices, name: str = "devices") -> list[torch.device]:
    if isinstance(devices, str) or not isinstance(devices, Iterable):
        return [as_device(devices, name)]
    found = [as_device(each, f"{name}[{at}]") for at, each in enumerate(devices)]
    if not found:
        raise ValueError(f"{name} must name at least one device, got none")
    return found


def as_device(value: Any, name: str = "device") -> torch.device:
    """Return a device that is present, spelt as its tensors spell it. -1 is the CPU, as in mmcv."""
    device = value if isinstance(value, torch.device) else _parse(value, name)
    if device.type == "cpu":
        return HOST
    if device.type == "meta":
        return torch.device("meta")
    count = _count(device.type)
    if (device.index or 0) >= count:
        raise ValueError(
            f"{name} must be a device that is present, got {value!r}: "
            f"torch finds {count} {device.type} device{'s' * (count != 1)}"
        )
    if device.index is None:
        module = torch.get_device_module(device.type)
        return torch.device(device.type, module.current_device() if count > 1 else 0)
    return device


def cpu_without_accelerator(devices: Any) -> Any:
    """Where there is no accelerator, read each device's number as the CPU, as torch's `DataParallel` does."""
    if _count(_accelerator()) or isinstance(devices, str | bool):
        return devices
    if isinstance(devices, Iterable):
        return [cpu_without_accelerator(each) for each in devices]
    return -1 if isinstance(devices, numbers.Integral) and int(devices) >= 0 else devices


def as_ids(devices: Iterable[torch.device]) -> list[Device]:
    """Spell devices as torch and mmcv do for an overriding method: by number, where they have one."""
    return [-1 if each == HOST else each.index if each.type == _accelerator() else each for each in devices]


def default_devices(module: torch.nn.Module) -> list[torch.device]:
    """Return every device of the type that `module` is on, or else of the accelerator; or else the CPU."""
    first = next((each.device for each in module.parameters()), HOST)
    if first.type == "cpu":
        return [torch.device(_accelerator(), number) for number in range(_count(_accelerator()))] or [HOST]
    others = [torch.device(first.type, number) for number in range(_count(first.type))]
    return list(dict.fromkeys([first, *others]))


def _parse(value: Any, name: str) -> torch.device:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Integral):
        raise TypeError(f"{name} must be a device, its name or its number, got {value!r}")
    if isinstance(value, str):
        spelt = value.strip().lower()
    else:
        spelt = "cpu" if value == -1 else f"{_accelerator()}:{value}"
    try:
        device = torch.device(spelt)
        # Torch keeps an index in 8 bits, and reads 'cuda:256' as 'cuda:0'.
        if str(device) == spelt:
            return device
    except RuntimeError:
        pass
    raise ValueError(f"{name} must be a device such as 'cpu', 'cuda:0', 0, or -1 for the CPU, got {value!r}")


def _accelerator() -> str:
    return _versions.accelerator_type() or "cuda"


def _count(device_type: str) -> int:
    module: Any = getattr(torch, device_type, None)
    return module.device_count() if hasattr(module, "device_count") and module.is_available() else 0
