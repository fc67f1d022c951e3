"""The ops and backends that this process knows."""

from __future__ import annotations

import importlib
import os
import pkgutil
import threading
import warnings
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mmops._core.backend import Backend
    from mmops._core.op import Op

REFERENCE = "reference"
ENTRY_POINT_GROUP = "mmops.backends"

# The dispatcher's cache. It lives here because every registration outdates it.
routes: dict[Any, Any] = {}

_ops: dict[str, Op] = {}
_backends: dict[str, Backend] = {}
_discovery_started = False
_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def register_op(op: Op) -> None:
    if op.name in _ops:
        raise ValueError(f"an op named {op.name!r} exists already; the ops are: {', '.join(list_ops())}")
    _ops[op.name] = op


def list_ops() -> list[str]:
    """Return the names of all dispatched ops, sorted."""
    return sorted(_ops)


def get_op(name: str) -> Op:
    op = _ops.get(name.lower()) if isinstance(name, str) else None
    if op is None:
        raise ValueError(f"unknown op {name!r}; the ops are: {', '.join(list_ops())}")
    return op


def register_backend(backend: Backend) -> Backend:
    """Make a backend a candidate for every later call, and return it."""
    from mmops._core.backend import Backend

    if not isinstance(backend, Backend):
        raise TypeError(f"backend must be an mmops.Backend, got {type(backend).__name__}")
    with _lock:
        _discover()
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


def _discover() -> None:
    """Register the built-in backends, then those of installed packages. Runs once, on first need."""
    global _discovery_started
    if _discovery_started:
        return
    _discovery_started = True
    from importlib.metadata import entry_points

    built_in = importlib.import_module("mmops.backends")
    for module in pkgutil.iter_modules(built_in.__path__, "mmops.backends."):
        if module.ispkg:
            register_backend(importlib.import_module(module.name).backend)
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        _load_plugin(entry)


def _load_plugin(entry: Any) -> None:
    from mmops._core.backend import Backend

    try:
        loaded = entry.load()
        backend = loaded() if callable(loaded) else loaded
        if backend not in _backends.values():
            register_backend(backend)
    except Exception as error:
        reason = f"loading {entry.value} raised {type(error).__name__}: {error}"
        name = entry.name if entry.name.lower() not in _backends else entry.value
        broken = Backend(name, device_type=None, unavailable=lambda: reason)
        _backends.setdefault(broken.name, broken)
        warnings.warn(f"mmops backend {name!r} is unavailable: {reason}", stacklevel=2)
