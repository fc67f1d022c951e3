"""What differs between the versions of torch that mmops runs on."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch

# Without the rest of the string, so that a vendor's "2.8.0a0+git" counts as 2.8.
TORCH = tuple(int(part) for part in torch.__version__.split(".")[:2])

# Without it, Inductor may hand an op other strides than were traced, and expect the traced result's.
EXACT_STRIDES_TAG = getattr(torch.Tag, "needs_exact_strides", None) or torch.Tag.needs_fixed_stride_order
HOST_WAIT_TAGS = (torch.Tag.cudagraph_unsafe,) if hasattr(torch.Tag, "cudagraph_unsafe") else ()

is_exporting: Callable[[], bool] = getattr(torch.compiler, "is_exporting", lambda: False)


def require_torch(major: int, minor: int, feature: str) -> None:
    if (major, minor) > TORCH:
        raise NotImplementedError(f"{feature} needs torch {major}.{minor} or later, not {torch.__version__}")


def accelerator_type() -> str | None:
    """Return the type of device that torch takes for its accelerator. There may be none of it present."""
    if TORCH >= (2, 7):
        device = torch.accelerator.current_accelerator()
        return device.type if device else None
    for name in (torch._C._get_privateuse1_backend_name(), "cuda", "xpu", "mps"):
        if hasattr(torch, name) and getattr(torch, name).is_available():
            return name
    return None


def register_container_with_fx(kind: type, flatten: Callable[[Any], tuple[list[Any], Any]]) -> None:
    """An exported program used to take its arguments apart by a table of its own."""
    if TORCH < (2, 8):
        torch.fx._pytree.register_pytree_flatten_spec(kind, lambda value, _: flatten(value)[0])


def allows_tf32() -> bool:
    """Tell whether products on a GPU may round to TF32. The older flag raises once the newer is set."""
    matmul = torch.backends.cuda.matmul
    return matmul.fp32_precision == "tf32" if TORCH >= (2, 9) else matmul.allow_tf32


def is_known(condition: Any) -> bool:
    """Evaluate a condition on sizes. While tracing, one on a size that depends on data is False."""
    if not torch.compiler.is_dynamo_compiling() and not isinstance(condition, torch.SymBool):
        return bool(condition)
    from torch.fx.experimental import symbolic_shapes

    if TORCH >= (2, 8):
        return symbolic_shapes.guard_or_false(condition)
    if torch.compiler.is_dynamo_compiling():  # It traces no other test, and raises if this can't decide.
        return symbolic_shapes.guard_size_oblivious(condition)
    return bool(condition) if condition.node.has_hint() else symbolic_shapes.statically_known_true(condition)


def put_before_cpu_kernel(library: torch.library.Library, op: Any, kernel: Callable[..., Any]) -> None:
    """Give another library's op a CPU kernel. Where that returns None, the op's own runs."""
    # Before 2.9 a replaced kernel can't be called. So this one goes a step earlier, where all devices pass.
    replaced = torch.library.get_kernel(op, "CPU") if TORCH >= (2, 9) else None

    def either(keys: Any, *args: Any) -> Any:
        if args[0].is_cpu and (result := kernel(*args)) is not None:
            return result
        if replaced is not None:
            return replaced.call_boxed(keys, *args)
        return op.redispatch(keys.remove(torch.DispatchKey.BackendSelect), *args)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        key = "BackendSelect" if replaced is None else "CPU"
        library.impl(op, torch.compiler.disable(either), key, with_keyset=True)
