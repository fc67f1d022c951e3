"""Detection operators for PyTorch, routed to the best kernel for each device."""

from mmops import ops
from mmops._core.arguments import Output, coordinate, feature, index
from mmops._core.backend import Backend, Kernel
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
    "coordinate",
    "explain",
    "feature",
    "index",
    "list_backends",
    "list_ops",
    "ops",
    "register_backend",
    "set_fallback",
    "use_backend",
]
