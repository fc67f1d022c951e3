"""Torch's state around an eager call: autocast and `torch.compile`."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from mmops._core.op import Function

PLAIN_TYPES = (Tensor, torch.nn.Parameter)


@functools.cache
def autocast_type(device: torch.device) -> str | None:
    """Return the device's type, or None for one that has no autocast, such as `meta`."""
    return device.type if torch.amp.is_autocast_available(device.type) else None


def call_without_autocast(device_type: str, function: Callable[..., Any], *args: Any) -> Any:
    was_on = torch.is_autocast_enabled(device_type)
    try:
        torch.set_autocast_enabled(device_type, False)
        return function(*args)
    finally:
        torch.set_autocast_enabled(device_type, was_on)


def never_compiled(function: Function) -> Function:
    """Hide a function and all that it calls from `torch.compile`, without importing that compiler.

    After a graph break, the compiler tries every Python frame that starts, those of Numba too.
    """
    disabled: list[Callable[..., Any]] = []

    def call(*args: Any) -> Any:
        if not disabled:
            if "torch._dynamo" not in sys.modules:
                return function(*args)
            disabled.append(torch.compiler.disable(function))
        return disabled[0](*args)

    return cast(Function, call)
