"""Detection operators for PyTorch, routed to the best kernel for each device."""

import importlib
from types import ModuleType

from mmops import layout, onnx, ops, parallel  # noqa: F401 (`onnx` hooks into the exporter)
from mmops._core.arguments import Output, coordinate, feature, index
from mmops._core.backend import Backend, Kernel
from mmops._core.convert import convert
from mmops._core.dispatch import set_fallback, use_backend
from mmops._core.errors import FallbackWarning, KernelResultError, NoKernelError
from mmops._core.explain import Explanation, explain
from mmops._core.op import Op
from mmops._core.registry import list_backends, list_ops, register_backend
from mmops._core.tensor_op import TensorOp

__version__ = "0.1.0"

__all__ = [
    "Backend",
    "Explanation",
    "FallbackWarning",
    "Kernel",
    "KernelResultError",
    "NoKernelError",
    "Op",
    "Output",
    "TensorOp",
    "convert",
    "coordinate",
    "explain",
    "feature",
    "index",
    "layout",
    "list_backends",
    "list_ops",
    "ops",
    "parallel",
    "register_backend",
    "set_fallback",
    "use_backend",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("compat", "testing"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
