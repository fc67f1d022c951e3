"""Copying a module to several devices, and running the copies."""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from mmops._core import select
from mmops.parallel._copies import scatter_op


def uncompiled(module: nn.Module) -> nn.Module:
    """Return what `torch.compile` has wrapped, by the name that it has in a state dict, or else `module`."""
    inner = dict(module.named_children()).get("_orig_mod")
    return module if inner is None else uncompiled(inner)


def replicate(module: nn.Module, device: torch.device) -> nn.Module:
    """Return a copy for one call. Its gradients reach `module`; what it writes to its buffers does not."""
    originals = [*module.parameters(), *module.buffers()]
    copies: dict[int, Tensor | None] = {id(None): None}
    for original, copy in zip(originals, scatter_op(originals, device), strict=True):
        shares_buffer = copy is original and not isinstance(original, nn.Parameter)
        copies[id(original)] = copy.clone() if shares_buffer else copy
    plain = [each for each in module.modules() if uncompiled(each) is each]
    replicas = {id(each): each._replicate_for_data_parallel() for each in plain}
    # What was compiled is tied to the original's parameters, so a replica runs the code that it came from.
    replicas |= {id(each): replicas[id(uncompiled(each))] for each in module.modules()}
    for each in plain:
        replica = replicas[id(each)]
        for name, value in vars(each).items():
            is_compiled = inspect.isfunction(value) and hasattr(value, "_torchdynamo_orig_callable")
            method = inspect.unwrap(value, stop=inspect.ismethod) if is_compiled else value
            if inspect.ismethod(method) and id(method.__self__) in replicas:
                vars(replica)[name] = types.MethodType(method.__func__, replicas[id(method.__self__)])
        for name, child in each._modules.items():
            replica._modules[name] = replicas.get(id(child))
        for name, parameter in each._parameters.items():
            replica._parameters[name] = copies[id(parameter)]
        for name, buffer in each._buffers.items():
            replica._buffers[name] = copies[id(buffer)]
    return replicas[id(module)]


def run_all(calls: Sequence[Callable[[], Any]], devices: Sequence[torch.device]) -> list[Any]:
    """Run each call on its device, and return the results in order."""
    numbered = [
        functools.partial(_run, call, replica, device)
        for replica, (call, device) in enumerate(zip(calls, devices, strict=True))
    ]
    # On one device threads would only contend, and draw random numbers in an order that varies.
    if len(set(devices)) == 1:
        return [call() for call in numbered]
    with ThreadPoolExecutor(len(calls), thread_name_prefix="mmops-replica") as pool:
        futures = [pool.submit(_as_this_thread(*each)) for each in zip(numbered, devices, strict=True)]
    return [future.result() for future in futures]


def _run(call: Callable[[], Any], replica: int, device: torch.device) -> Any:
    module: Any = getattr(torch, device.type, None)
    try:
        with module.device(device) if hasattr(module, "device") else contextlib.nullcontext():
            return call()
    except Exception as error:
        # The error itself goes on, so that `except torch.OutOfMemoryError` and its like still work.
        where = f"in replica {replica} on device {device}"
        if len(error.args) <= 1 and all(isinstance(each, str) for each in error.args):
            error.args = (f"{error.args[0]} ({where})" if error.args else where,)
        if where not in str(error):
            error.__notes__ = [*getattr(error, "__notes__", ()), where]
        raise


def _as_this_thread(call: Callable[[], Any], device: torch.device) -> Callable[[], Any]:
    """Carry the settings that belong to a thread over to the thread that will make the call."""
    inference, grad, pinned = torch.is_inference_mode_enabled(), torch.is_grad_enabled(), select.pin.name
    casts = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    cast_dtype = torch.get_autocast_dtype(device.type) if casts else None
    module: Any = getattr(torch, device.type, None)
    # The inputs were made ready for the caller's stream.
    stream = module.current_stream(device) if hasattr(module, "stream") else None

    def run() -> Any:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(inference))
            stack.enter_context(torch.set_grad_enabled(grad))
            stack.enter_context(select.Pinned(pinned))
            if casts:
                stack.enter_context(torch.autocast(device.type, cast_dtype))
            if stream is not None:
                stack.enter_context(module.stream(stream))
            return call()

    return run
