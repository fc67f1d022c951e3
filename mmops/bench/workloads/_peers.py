"""Peers that are made of mmops's `reference`, or of a plain composition of torch calls."""

import os
import shutil
import sys
from collections.abc import Callable
from typing import Any, cast

import torch

from mmops import use_backend
from mmops._core.op import Function, answered_by
from mmops._core.registry import REFERENCE, get_backend, get_op
from mmops.bench.workload import Call, Peer


def on_reference(call: Call) -> dict[str, Peer]:
    def pinned() -> Any:
        with use_backend("reference"):
            return call()

    return {"reference": Peer(lambda: pinned)}


def on_reference_and_compiled(
    name: str, call: Call, composition: Callable[..., Any] | None = None
) -> dict[str, Peer]:
    """Add `torch.compile` of that op's `reference` kernel, or of another composition with its arguments."""

    def prepare() -> Call:
        op, kernel = get_op(name), get_backend(REFERENCE).find_kernel(name)
        assert kernel
        torch.compiler.reset()  # Or it would count the sizes of earlier workloads against its limit.
        function = compiled(composition or kernel.function)

        def diverted() -> Any:
            with answered_by(op, lambda args: function(*args)):
                return call()

        return diverted

    return {**on_reference(call), "torch.compile": Peer(prepare)}


def compiled(function: Function) -> Function:
    """Return `torch.compile` of a function, for its sizes alone. Call this in a `Peer`'s `prepare`."""
    compiler = os.environ.get("CXX") or {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
    if not shutil.which(compiler):
        raise ImportError(f"it needs the C++ compiler {compiler}")
    return cast(Function, torch.compile(function, fullgraph=True, dynamic=False))
