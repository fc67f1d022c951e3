"""Which kernel serves a call, and why not the others: priorities, pins and the fallback policy."""

from __future__ import annotations

import functools
import threading
import warnings
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor

from mmops._core import registry
from mmops._core.errors import FallbackWarning, NoKernelError
from mmops._core.op import Args, Function, Op, dtype_name
from mmops._core.registry import Backend, Kernel

Dtypes = tuple[torch.dtype | None, ...]

_POLICIES = ("warn", "error", "silent")
_policy = "warn"
_warned: set[tuple[str, str]] = set()


@dataclass(frozen=True)
class Route:
    """How a backend serves an op for one device and one set of dtypes.

    Attributes:
        is_first_choice: Whether it serves every such call that its kernel does not refuse. A fallback is no
            first choice, since each of its calls answers to the policy.
    """

    op: Op
    backend: Backend
    kernel: Kernel
    dtypes: Dtypes
    via_host: bool
    takes_contiguous_as_is: bool
    is_first_choice: bool = False

    def takes_as_is(self, args: Args) -> bool:
        """Tell whether the kernel is sure to take a call's tensors with no conversion."""
        if not self.takes_contiguous_as_is:
            return False
        for at, spec in enumerate(self.op.tensors):
            if (tensor := args[at]) is None or tensor.is_contiguous():
                continue
            if self.memory_format(tensor, spec.role == "feature") is not None:
                return False
        return True

    def memory_format(self, tensor: Tensor, is_feature: bool) -> torch.memory_format | None:
        """Return the format that the kernel needs `tensor` in, or None if it fits as it is."""
        formats = self.kernel.memory_formats
        if formats[0] is torch.contiguous_format and tensor.is_contiguous():
            return None
        if torch.preserve_format in formats:
            return None
        if not is_feature or tensor.dim() != 4:
            return None if tensor.is_contiguous() else torch.contiguous_format
        for memory_format in formats:
            if tensor.is_contiguous(memory_format=memory_format):
                return None
        return formats[0]


class _Pin(threading.local):
    def __init__(self) -> None:
        self.name: str | None = None


pin = _Pin()


def use_backend(name: str) -> Pinned:
    """Pin this thread's calls to one backend inside a `with` block. A call that it can't serve raises."""
    if torch.compiler.is_compiling():  # The registry can't be traced. The name is checked when an op runs.
        return Pinned(name.strip().lower())
    return Pinned(registry.get_backend(name).name)


class Pinned:
    """A `with` block or decorator that pins. Older `torch.compile` can't enter one made of a generator."""

    def __init__(self, name: str | None) -> None:
        self.name = name

    def __enter__(self) -> None:
        self.outer, pin.name = pin.name, self.name

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        pin.name = self.outer

    def __call__(self, function: Function) -> Function:
        @functools.wraps(function)
        def pinned(*args: Any, **kwargs: Any) -> Any:
            with Pinned(self.name):
                return function(*args, **kwargs)

        return cast(Function, pinned)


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


def choose(op: Op, args: Args, pinned: str | None) -> tuple[Route | None, dict[str, str]]:
    """Return the first route that takes a call, if any, and the reasons of the backends before it."""
    device = op.device(args)
    dtypes = tuple([None if each is None else each.dtype for each in args[: len(op.tensors)]])
    key = (op, device, dtypes, pinned)
    plans = registry.routes.get(key)
    if plans is None:
        backends = [registry.get_backend(pinned)] if pinned else registry.list_backends()
        plans = registry.routes[key] = dict.fromkeys(backends)
    refusals = {}
    for backend, plan in plans.items():
        if plan is None:  # Planning imports kernels, so a backend is asked only once it is reached.
            plan = plan_route(op, backend, device, dtypes, bool(pinned))
            if isinstance(plan, Route) and (pinned or backend.name != registry.REFERENCE):
                is_first = not any(isinstance(each, Route) for each in plans.values())
                plan = replace(plan, is_first_choice=is_first)
            plans[backend] = plan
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


def select(op: Op, args: Args, pinned: str | None) -> Route:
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


def mark_unavailable(route: Route, device: torch.device, error: Exception) -> None:
    """Pass over a kernel that raised `KernelUnavailable`, in every later call on that device."""
    route.kernel.unavailable[device] = str(error)
    registry.routes.clear()


def plan_route(op: Op, backend: Backend, device: torch.device, dtypes: Dtypes, pinned: bool) -> Route | str:
    """Return how `backend` would serve such a call, or the reason why it can't."""
    device_type = device.type
    emulated = backend.emulated_on == device_type
    if backend.device_type not in (None, device_type) and not (emulated and pinned):
        if emulated:
            return f"serves {device_type} tensors only while pinned"
        return f"serves {backend.device_type} tensors, not {device_type}"
    if not backend.why_unavailable() and backend.unavailable_on and (why := backend.unavailable_on(device)):
        return f"unavailable on {device}: {why}"
    kernel = backend.find_kernel(op)
    if reason := backend.why_unavailable():
        return f"unavailable: {reason}"
    if kernel is None:
        return f"has no {op.name} kernel"
    if device in kernel.unavailable:
        return f"its {op.name} kernel is unavailable on {device}: {kernel.unavailable[device]}"
    targets = _target_dtypes(op, kernel, dtypes)
    if isinstance(targets, str):
        return targets
    via_host = kernel.device == "cpu" and device_type != "cpu"
    as_is = targets == dtypes and not via_host and set(kernel.memory_formats) != {torch.channels_last}
    return Route(op, backend, kernel, targets, via_host, as_is)


def _target_dtypes(op: Op, kernel: Kernel, dtypes: Dtypes) -> Dtypes | str:
    roles = [spec.role if dtype else None for spec, dtype in zip(op.tensors, dtypes, strict=True)]
    features = [dtype for role, dtype in zip(roles, dtypes, strict=True) if dtype and role == "feature"]
    targets: list[torch.dtype | None] = []
    for spec, dtype in zip(op.tensors, dtypes, strict=True):
        if dtype is None or (spec.role == "index" and dtype in spec.index_dtypes):
            targets.append(dtype)
            continue
        if spec.role == "index":
            targets.append(functools.reduce(torch.promote_types, spec.index_dtypes))
            continue
        if spec.role == "feature":
            wanted = functools.reduce(torch.promote_types, features)
            target = _nearest_taken(kernel, wanted)
        else:
            wanted = torch.promote_types(dtype, torch.float32)
            # Beside features, `dtypes` speaks of those, and float32 coordinates always pass.
            target = wanted if features and wanted == torch.float32 else _nearest_taken(kernel, wanted)
            if target is not None and target.itemsize < 4:
                target = torch.float32
        if target is None:
            taken = ", ".join(map(dtype_name, kernel.dtypes or ()))
            return f"takes {taken}, and {spec.name} needs {dtype_name(wanted)}"
        targets.append(target)
    return tuple(targets)


def _nearest_taken(kernel: Kernel, dtype: torch.dtype) -> torch.dtype | None:
    if kernel.dtypes is None or dtype in kernel.dtypes:
        return dtype
    if not dtype.is_floating_point:
        return None
    floats = sorted((each for each in kernel.dtypes if each.is_floating_point), key=lambda f: f.itemsize)
    wider = [each for each in floats if each.itemsize > dtype.itemsize]
    return wider[0] if wider else floats[-1] if floats and kernel.downcast else None
