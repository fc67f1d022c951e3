"""Detection operators for PyTorch, routed to the best kernel for each device."""

import importlib
import sys
from types import ModuleType

from mmops import _moved, layout, onnx, ops, parallel  # noqa: F401 (`_moved` and `onnx` act on import)
from mmops._core.errors import FallbackWarning, KernelResultError, KernelUnavailable, NoKernelError
from mmops._core.explain import Explanation, explain
from mmops._core.op import Op, Output, coordinate, feature, index
from mmops._core.registry import Backend, Kernel, list_backends, list_ops, register_backend
from mmops._core.select import set_fallback, use_backend
from mmops._core.torch_op import TensorOp
from mmops.compat import _flops  # noqa: F401 (it acts on import)
from mmops.layout._convert import convert
from mmops.ops import _torchscript  # noqa: F401 (it acts on import)

__version__ = "0.1.0"

__all__ = [
    "Backend",
    "Explanation",
    "FallbackWarning",
    "Kernel",
    "KernelResultError",
    "KernelUnavailable",
    "NoKernelError",
    "Op",
    "Output",
    "TensorOp",
    "convert",
    "coordinate",
    "empty_cache",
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


def empty_cache() -> None:
    """Give back to the system the memory that the CPU backend keeps for its next large results."""
    if pages := sys.modules.get("mmops.backends.cpu._runtime.pages"):  # Until it is imported, none is kept.
        pages.release()


def __getattr__(name: str) -> ModuleType:
    if name in ("compat", "testing"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
