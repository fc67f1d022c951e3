"""Choosing the backend for a call: priorities, pins and the fallback policy."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from mmops._core import registry
from mmops._core.backend import Kernel
from mmops._core.conversion import dtype_name
from mmops._core.errors import FallbackWarning, NoKernelError
from mmops._core.op import Op
from mmops._core.route import Route, plan_route

_POLICIES = ("warn", "error", "silent")
_policy = "warn"
_warned: set[tuple[str, str]] = set()


class _Pin(threading.local):
    def __init__(self) -> None:
        self.name: str | None = None


pin = _Pin()


def use_backend(name: str) -> contextlib.AbstractContextManager[None]:
    """Pin this thread's calls to one backend inside a `with` block. A call that it can't serve raises."""
    if torch.compiler.is_compiling():  # The registry can't be traced. The name is checked when an op runs.
        return pinned_to(name.strip().lower())
    return pinned_to(registry.get_backend(name).name)


@contextlib.contextmanager
def pinned_to(name: str | None) -> Iterator[None]:
    outer, pin.name = pin.name, name
    try:
        yield
    finally:
        pin.name = outer


def set_fallback(policy: str) -> str:
    """Say what happens when only `reference` can serve a call, and return the policy that held before.

    Args:
        policy: "warn" runs it and warns once for each op and device type, "error" raises
            `NoKernelError`, and "silent" just runs it. It holds for all threads.
    """
    global _policy
    if not isinstance(policy, str) or policy.lower() not in _POLICIES:
        raise ValueError(f"policy must be one of {', '.join(_POLICIES)}, got {policy!r}")
    previous, _policy = _policy, policy.lower()
    _warned.clear()
    return previous


def choose(op: Op, args: tuple[Any, ...], pinned: str | None) -> tuple[Route | None, dict[str, str]]:
    """Return the first route that takes a call, if any, and the reasons of the backends before it."""
    device_type = op.device_type(args)
    dtypes = tuple([None if each is None else each.dtype for each in args[: len(op.tensors)]])
    key = (op, device_type, dtypes, pinned)
    plans = registry.routes.get(key)
    if plans is None:
        backends = [registry.get_backend(pinned)] if pinned else registry.list_backends()
        plans = registry.routes[key] = dict.fromkeys(backends)
    refusals = {}
    for backend, plan in plans.items():
        if plan is None:  # Planning imports kernels, so a backend is asked only once it is reached.
            plan = plans[backend] = plan_route(op, backend, device_type, dtypes, bool(pinned))
        if isinstance(plan, str):
            refusals[backend.name] = plan
        elif (plan.kernel.unsupported and (reason := plan.kernel.unsupported(*args))) or (
            not op.tensors and (reason := _untaken_dtype(plan.kernel, args[0]))
        ):
            refusals[backend.name] = reason
        elif backend.name == registry.REFERENCE and not pinned and _policy == "error":
            refusals[backend.name] = "the fallback policy is 'error'"
        else:
            return plan, refusals
    if pinned:
        others = (backend.name for backend in registry.list_backends() if backend.name != pinned)
        refusals.update(dict.fromkeys(others, f"not tried, because {pinned!r} is pinned"))
    return None, refusals


def _untaken_dtype(kernel: Kernel, tensors: Any) -> str | None:
    """Refuse for an op that takes a list of tensors and converts none of them, such as `scatter`."""
    if kernel.dtypes is not None and isinstance(tensors, list):
        for tensor in tensors:
            if tensor.dtype not in kernel.dtypes:
                return f"takes {', '.join(map(dtype_name, kernel.dtypes))}, got {dtype_name(tensor.dtype)}"
    return None


def select(op: Op, args: tuple[Any, ...], pinned: str | None) -> Route:
    """Return the route for a call, applying the fallback policy."""
    route, refusals = choose(op, args, pinned)
    if route is None:
        raise NoKernelError(f"no backend can serve {op.name} on {op.device_type(args)}:{_lines(refusals)}")
    if route.backend.name == registry.REFERENCE and not pinned:
        report_fallback(op.name, op.device_type(args), refusals)
    return route


def report_fallback(what: str, device_type: str, refusals: dict[str, str]) -> None:
    """Apply the fallback policy to work that is about to run on `reference`."""
    if _policy == "error":
        refusals = {**refusals, registry.REFERENCE: "the fallback policy is 'error'"}
        raise NoKernelError(f"no backend can serve {what} on {device_type}:{_lines(refusals)}")
    if _policy == "warn" and (what, device_type) not in _warned:
        message = f"{what} on {device_type} runs on the slow reference backend:{_lines(refusals)}"
        warnings.warn(message, FallbackWarning, stacklevel=2)
        _warned.add((what, device_type))


def _lines(refusals: dict[str, str]) -> str:
    return "".join(f"\n  {name}: {reason}" for name, reason in refusals.items())
