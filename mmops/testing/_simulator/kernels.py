"""The simulator's kernels for torch's own operations: check the devices, then run the host's kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mmops._core.eager import call_without_autocast
from mmops.testing._simulator import memory

# These have no kernel for the host alone, and their generic one ends in a hook for C++ backends.
_GENERIC = ("copy_", "_to_copy", "convolution", "_convolution", "convolution_backward")
_CROSSING_DEVICES = ("copy_", "_to_copy")
_WITH_HOST_INDICES = ("index", "_index_put_impl_")
_AUTOCAST = ("conv1d", "conv2d", "conv3d", "linear", "matmul", "mm", "bmm", "addmm", "baddbmm")
# The ops of torchvision for which torch_mlu has kernels.
_VISION = ("roi_align", "_roi_align_backward", "nms", "deform_conv2d", "_deform_conv2d_backward")

_vision = torch.library.Library("torchvision", "IMPL")
_aten = torch.library.Library("aten", "IMPL")
_everything = torch.library.Library("_", "IMPL")


def register() -> None:
    on_host = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    names = {name.removeprefix("aten::") for name in on_host if name.startswith("aten::")}
    for name in names.union(_GENERIC):
        _aten.impl(name, _lazily("aten", name), "PrivateUse1")
    for name in _VISION:
        _vision.impl(name, _lazily("torchvision", name), "PrivateUse1")
    _everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in _AUTOCAST:
        _aten.impl(name, functools.partial(_autocast, getattr(torch.ops.aten, name)), "AutocastPrivateUse1")


def _lazily(library: str, name: str) -> Callable[..., Any]:
    """Look an operation up when it is first called, since few of the thousand ever are."""
    base, _, overload = name.partition(".")

    @functools.cache
    def kernel() -> Callable[..., Any]:
        op = getattr(getattr(getattr(torch.ops, library), base), overload or "default")
        if op.is_view or base == "set_":
            return functools.partial(op.redispatch, memory.HOST_KERNEL)
        return functools.partial(_run_on_host, op, base)

    return lambda *args, **kwargs: kernel()(*args, **kwargs)


def _run_on_host(op: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    twins: list[tuple[Tensor, Tensor]] = []
    devices: dict[torch.device, None] = {}

    def lower(value: Any, host_allowed: bool = False) -> Any:
        if isinstance(value, list | tuple):
            return [lower(each, name in _WITH_HOST_INDICES) for each in value]
        if not isinstance(value, Tensor):
            return value
        if value.is_cpu:
            if value.dim() and not host_allowed:
                devices[value.device] = None
            twins.append((value, value))
        else:
            devices[value.device] = None
            twins.append((value, memory.on_host(value)))
        return twins[-1][1]

    host_args, host_kwargs = (
        [lower(each) for each in args],
        {key: lower(each) for key, each in kwargs.items()},
    )
    if len(devices) > 1 and name not in _CROSSING_DEVICES:
        found = " and ".join(map(str, devices))
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found {found}")
    device = kwargs.get("device") or next(iter(devices))
    if kwargs.get("device") is not None and device.type == "mlu":
        device, host_kwargs["device"] = torch.get_device_module("mlu").resolve(device), memory.HOST
    # A number that torch wrapped in a tensor, as in `x % 3`, arrives bare, and needs another overload.
    if ".Tensor" in op.name() and len(args) > 1 and isinstance(args[1], int | float):
        op = op.overloadpacket
    result = call_without_autocast("cpu", lambda: op(*host_args, **host_kwargs))

    def lift(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)([lift(each) for each in value])
        if not isinstance(value, Tensor):
            return value
        for original, twin in twins:
            if twin is value:
                resized = twin.shape != original.shape or twin.stride() != original.stride()
                return memory.point_at(original, twin) if resized else original
        return memory.on_device(value, device) if device.type == "mlu" else value

    return lift(result)


def _autocast(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    def cast(value: Any) -> Any:
        eligible = isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64
        return value.to(torch.get_autocast_dtype("mlu")) if eligible else value

    return call_without_autocast("mlu", lambda: op(*map(cast, args), **kwargs))
