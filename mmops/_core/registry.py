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
# A vendor's library may answer a missing driver with `sys.exit`.
PLUGIN_ERRORS = (Exception, SystemExit)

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
        raise ValueError(f"an op named {op.name!r} exists already; the ops are: {', '.join(sorted(_ops))}")
    _ops[op.name] = op


def list_ops() -> list[str]:
    """Return the names of all dispatched ops, sorted. Installed plugins may add some."""
    with _lock:
        _discover()
        return sorted(_ops)


def get_op(name: str) -> Op:
    key = name.lower() if isinstance(name, str) else ""
    if key not in _ops and key not in list_ops():
        raise ValueError(f"unknown op {name!r}; the ops are: {', '.join(list_ops())}")
    return _ops[key]


def register_backend(backend: Backend) -> Backend:
    """Make a backend a candidate for every later call, and return it."""
    from mmops._core.backend import Backend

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
        for module in pkgutil.iter_modules(built_in.__path__, "mmops.backends."):
            if module.ispkg:
                backend = importlib.import_module(module.name).backend
                _backends[backend.name] = backend


def _discover() -> None:
    """Register the built-in backends, then those of installed packages. Runs once, on first need."""
    global _discovery_started
    if _discovery_started:
        return
    _discovery_started = True
    from importlib.metadata import entry_points

    _add_built_in()
    # Warn last: where warnings are errors, the first broken plugin must not hide those after it.
    for broken in filter(None, [_load_plugin(entry) for entry in entry_points(group=ENTRY_POINT_GROUP)]):
        warnings.warn(
            f"mmops backend {broken.name!r} is unavailable: {broken.why_unavailable()}", stacklevel=2
        )


def _load_plugin(entry: Any) -> Backend | None:
    """Register a plugin's backend. If that fails, register and return a stand-in that says why."""
    from mmops._core.backend import Backend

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
