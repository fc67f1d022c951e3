"""Show which backend has a kernel for which op, why a backend is unavailable, the adapters and the cache."""

from __future__ import annotations

import argparse
import importlib.util

import torch

import mmops
from mmops._core import registry
from mmops._core.op import dtype_name
from mmops.cli import _kernel_cache
from mmops.cli._output import print_table
from mmops.compat import _adapters, _inherit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(options: argparse.Namespace) -> int:
    backends = mmops.list_backends()
    rows = [[op, *(_cell(backend, op) for backend in backends)] for op in mmops.list_ops()]
    print(f"mmops {mmops.__version__}, torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    print_table(["op", *(backend.name for backend in backends)], rows)
    print()
    print_table(["backend", "device", "priority", "status"], map(_status, backends))
    print()
    print_table(["adapter", "serves", "status"], map(_adapter_status, _adapters.ADAPTERS))
    print(f"\n{_kernel_cache.describe()}")
    return 0


def _cell(backend: mmops.Backend, op: str) -> str:
    kernel = backend.find_kernel(registry.get_op(op))
    if kernel is None:
        return "unavailable" if backend.why_unavailable() else "-"
    names = [dtype_name(dtype).replace("float", "f") for dtype in kernel.dtypes or ()]
    return " ".join(names) or "any dtype"


def _status(backend: mmops.Backend) -> list[str]:
    reason = backend.why_unavailable()
    status = f"unavailable: {reason}" if reason else "available"
    if backend.emulated_on and not reason:
        status += f"; serves {backend.emulated_on} tensors while pinned"
    return [backend.name, backend.device_type or "any", str(backend.priority), status]


def _adapter_status(name: str) -> list[str]:
    library, serves = _adapters.ADAPTERS[name]
    if library and importlib.util.find_spec(library) is None:
        return [name, serves, f"unavailable: {library} is not installed"]
    return [name, serves, "on" if name in _inherit.switched_on() else "available"]
