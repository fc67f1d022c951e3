"""The backends that this process knows, and their kernels."""

from __future__ import annotations

import dataclasses
import importlib
import importlib.util
import inspect
import os
import pkgutil
import sys
import threading
import warnings
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import torch

from mmops._core.op import OPS, Function, Op
from mmops._signals import deferred_signals

REFERENCE = "reference"
ENTRY_POINT_GROUP = "mmops.backends"
# A vendor's library may answer a missing driver with `sys.exit`.
PLUGIN_ERRORS = (Exception, SystemExit)

_FORMATS = (torch.contiguous_format, torch.channels_last, torch.preserve_format)

# What `select` and `plans` have worked out. It lives here because every registration outdates it.
routes: dict[Any, Any] = {}

_backends: dict[str, Backend] = {}
_discovery_started = False
_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


@dataclasses.dataclass(frozen=True)
class Backward:
    """A kernel's gradient function."""

    function: Callable[..., Any]
    deterministic: bool
    takes_needs_grad: bool
    stand_ins: bool
    differentiable: bool
    unavailable: dict[torch.device, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(eq=False)
class Kernel:
    """A backend's implementation of one op, with what it accepts. Made by `Backend.kernel`."""

    function: Callable[..., Any]
    dtypes: tuple[torch.dtype, ...] | None
    memory_formats: tuple[torch.memory_format, ...]
    unsupported: Callable[..., str | None] | None
    device: str | None
    downcast: bool
    backwards: list[Backward] = dataclasses.field(default_factory=list)
    # The devices on which it raised `KernelUnavailable`, with the reasons.
    unavailable: dict[torch.device, str] = dataclasses.field(default_factory=dict)
    fused_function: Callable[..., tuple[Any, ...]] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def backward(
        self, *, deterministic: bool = False, stand_ins: bool = False, differentiable: bool = False
    ) -> Callable[[Function], Function]:
        """Register the gradient function. It takes each differentiable result's gradient, then the arguments.

        It returns a gradient for each differentiable argument, in order. If it has a keyword
        `needs_grad`, that receives a bool for each of them, and it may return None for the unneeded.
        If the op saves results, it gets those as a tuple in the keyword `saved`.

        A kernel may have several. The first registered runs, unless only another suits.

        Args:
            deterministic: It suits `torch.use_deterministic_algorithms`.
            stand_ins: It reads no value of an argument that the op declares as not `saved`, and so may get
                an uninitialised tensor in its place.
            differentiable: It is made of differentiable calls, and so gives second derivatives too.
        """

        def register(function: Function) -> Function:
            takes_needs_grad = "needs_grad" in inspect.signature(function).parameters
            self.backwards.append(
                Backward(function, deterministic, takes_needs_grad, stand_ins, differentiable)
            )
            return function

        return register

    def fused(self, function: Function) -> Function:
        """Register a form that returns all that the op's function does. Only `nms` and `batched_nms` use one.

        It takes the same arguments, in eager calls that need no conversion and no gradient.
        """
        self.fused_function = function
        return function


class Backend:
    """A named set of kernels for one type of device.

    Args:
        name: What `use_backend` takes. Letter case is ignored.
        device_type: The `torch.device` type that it serves; None for all.
        priority: The highest wins on its device type. Built-in backends have 0.
        kernels: A module that registers the kernels, imported on first need. If it is a package, its
            submodule named after an op's family is imported when that op is first needed.
        unavailable: Returns why the backend can't run on this machine, or None. Asked once.
        emulated_on: A further device type that it serves only while pinned, as an interpreter would.
        unavailable_on: Takes a `torch.device`, and returns why the backend can't serve that one, or None.
    """

    def __init__(
        self,
        name: str,
        device_type: str | None,
        priority: int = 0,
        kernels: str | None = None,
        unavailable: Callable[[], str | None] | None = None,
        emulated_on: str | None = None,
        unavailable_on: Callable[[torch.device], str | None] | None = None,
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise ValueError(f"name must be a non-empty string, got {name!r}")
        if not isinstance(device_type, str | None) or ":" in (device_type or ""):
            raise ValueError(f"device_type must be a name such as 'cuda', or None, got {device_type!r}")
        if not isinstance(priority, int | float):
            raise TypeError(f"priority must be a number, got {priority!r}")
        self.name = name.strip().lower()
        self.device_type = device_type and device_type.lower()
        self.priority = priority
        self.emulated_on = emulated_on
        self.unavailable_on = unavailable_on
        self._module = kernels
        self._unavailable = unavailable
        self._asked = self._broken = False
        self._reason: str | None = None
        self._kernels: dict[str, Kernel] = {}

    def __repr__(self) -> str:
        return f"Backend({self.name!r}, device_type={self.device_type!r}, priority={self.priority})"

    def kernel(
        self,
        op: str,
        *,
        dtypes: torch.dtype | Iterable[torch.dtype] | None = None,
        memory_format: torch.memory_format | Iterable[torch.memory_format] = torch.contiguous_format,
        unsupported: Callable[..., str | None] | None = None,
        device: str | None = None,
        downcast: bool = False,
    ) -> Callable[[Callable[..., Any]], Kernel]:
        """Register a function as this backend's kernel for `op`. It takes the tensors, then the options.

        Args:
            op: The op's name.
            dtypes: The feature dtypes that it takes; None for all. A narrower float is widened.
            memory_format: How it takes 4-D features; of several, the first is converted to. Other tensors
                come contiguous. With `torch.preserve_format`, every tensor comes with the caller's strides.
            unsupported: Takes the kernel's arguments before conversion, and returns a reason to refuse
                the call, or None.
            device: "cpu" asks for the arguments to be copied to the host, and the results back.
            downcast: Lets a float that is wider than all of `dtypes` be narrowed.
        """
        name = get_op(op).name
        formats = (memory_format,) if isinstance(memory_format, torch.memory_format) else (*memory_format,)
        if not formats or any(each not in _FORMATS for each in formats):
            raise ValueError(f"memory_format must be among {_FORMATS}, got {memory_format!r}")
        taken = None if dtypes is None else (dtypes,) if isinstance(dtypes, torch.dtype) else (*dtypes,)
        if taken is not None and not (taken and all(isinstance(each, torch.dtype) for each in taken)):
            raise ValueError(f"dtypes must be one or more torch dtypes, got {dtypes!r}")
        if device not in (None, "cpu", self.device_type):
            raise ValueError(f"device must be 'cpu' or the backend's {self.device_type!r}, got {device!r}")

        def register(function: Callable[..., Any]) -> Kernel:
            if name in self._kernels:
                raise ValueError(f"backend {self.name!r} already has a kernel for {name}")
            kernel = self._kernels[name] = Kernel(function, taken, formats, unsupported, device, downcast)
            routes.clear()
            return kernel

        return register

    def why_unavailable(self) -> str | None:
        """Return why this backend can't run on this machine, or None if it can."""
        if self._unavailable is not None and not self._asked:
            try:
                with deferred_signals():
                    self._reason = self._unavailable() or None
            except PLUGIN_ERRORS as error:
                self._mark_broken("its availability check", error)
            self._asked = True
        return self._reason

    def _forget_availability(self) -> None:
        self._asked, self._broken, self._reason = False, False, None
        routes.clear()

    def find_kernel(self, op: Op | str) -> Kernel | None:
        """Return the kernel for an op or its name, importing it if need be; None if none can run."""
        op = get_op(op) if isinstance(op, str) else op
        if self.why_unavailable() is None and self._module is not None:
            try:
                family = f"{self._module}.{op.family}"
                is_package = hasattr(self._import(self._module), "__path__")
                if is_package and importlib.util.find_spec(family):
                    self._import(family)
            except PLUGIN_ERRORS as error:
                self._mark_broken(f"importing {self._module}", error)
        if self._reason is not None:
            return None
        if op.name not in self._kernels and op.derived_from is not None:
            base_name, derive = op.derived_from
            if base := self.find_kernel(base_name):
                return derive(base)
        return self._kernels.get(op.name)

    def _import(self, name: str) -> ModuleType:
        if name in sys.modules:
            return importlib.import_module(name)  # It waits if another thread is still importing it.
        before = set(self._kernels)
        # An interrupt would leave a compiler half imported, and beyond repair.
        with deferred_signals():
            try:
                return importlib.import_module(name)
            except KeyboardInterrupt:  # The next attempt registers these again.
                for op in set(self._kernels) - before:
                    family = f"{self._module}.{OPS[op].family}"
                    if family not in sys.modules:
                        del self._kernels[op]
                raise

    def _mark_broken(self, step: str, error: BaseException) -> None:
        self._broken, self._reason = True, f"{step} raised {type(error).__name__}: {error}"
        routes.clear()
        warnings.warn(f"mmops backend {self.name!r} is unavailable: {self._reason}", stacklevel=2)


def list_ops() -> list[str]:
    """Return the names of all dispatched ops, sorted. Installed plugins may add some."""
    with _lock:
        _discover()
        return sorted(OPS)


def get_op(name: str) -> Op:
    key = name.lower() if isinstance(name, str) else ""
    if key not in OPS and key not in list_ops():
        raise ValueError(f"unknown op {name!r}; the ops are: {', '.join(list_ops())}")
    return OPS[key]


def register_backend(backend: Backend) -> Backend:
    """Make a backend a candidate for every later call, and return it."""
    if not isinstance(backend, Backend):
        raise TypeError(f"backend must be an mmops.Backend, got {type(backend).__name__}")
    with _lock:
        _add_built_in()  # Not the plugins: the caller may be one, in the middle of its import.
        if backend.name in _backends:
            raise ValueError(
                f"a backend named {backend.name!r} exists already; the backends are: {', '.join(_backends)}"
            )
        _backends[backend.name] = backend
        routes.clear()
    return backend


def unregister_backend(name: str) -> None:
    with _lock:
        del _backends[get_backend(name).name]
        routes.clear()


def list_backends() -> list[Backend]:
    """Return every backend, unavailable ones too, in the order in which they are tried."""
    with _lock:
        _discover()
        return sorted(_backends.values(), key=lambda each: (each.name == REFERENCE, -each.priority))


def get_backend(name: str) -> Backend:
    """Return the backend of that name, in any letter case."""
    backends = {backend.name: backend for backend in list_backends()}
    backend = backends.get(name.strip().lower()) if isinstance(name, str) else None
    if backend is None:
        raise ValueError(f"unknown backend {name!r}; the backends are: {', '.join(backends)}")
    return backend


def _add_built_in() -> None:
    if not _backends:
        built_in = importlib.import_module("mmops.backends")
        modules = pkgutil.iter_modules(built_in.__path__, "mmops.backends.")
        found = [importlib.import_module(each.name).backend for each in modules if each.ispkg]
        _backends.update({backend.name: backend for backend in found})


def _discover() -> None:
    """Register the built-in backends, then those of installed packages. Runs once, on first need."""
    global _discovery_started
    if _discovery_started:
        return
    with deferred_signals():
        try:
            _discovery_started = True
            from importlib.metadata import entry_points

            _add_built_in()
            failures = [_load_plugin(entry) for entry in entry_points(group=ENTRY_POINT_GROUP)]
        except KeyboardInterrupt:
            _discovery_started = False
            raise
    # Warn last: where warnings are errors, the first broken plugin must not hide those after it.
    for broken in filter(None, failures):
        warnings.warn(
            f"mmops backend {broken.name!r} is unavailable: {broken.why_unavailable()}", stacklevel=2
        )


def _load_plugin(entry: Any) -> Backend | None:
    """Register a plugin's backend. If that fails, register and return a stand-in that says why."""
    try:
        loaded = entry.load()
        backend = loaded() if callable(loaded) else loaded
        if backend not in _backends.values():
            register_backend(backend)
    except PLUGIN_ERRORS as error:
        reason = f"loading {entry.value} raised {type(error).__name__}: {error}"
        name = entry.name if entry.name.lower() not in _backends else entry.value
        broken = Backend(name, device_type=None, unavailable=lambda: reason)
        _backends.setdefault(broken.name, broken)
        return broken
    return None
