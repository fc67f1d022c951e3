"""Each private name of torch that the package reads, probed once, with what it does without it."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import has_torch_function_unary

Result = TypeVar("Result")

PROBED: dict[str, Any] = {}


def _probe(path: str) -> Any:
    """Return what `module:attribute.attribute` names, or None."""
    module, _, attributes = path.partition(":")
    try:
        PROBED[path] = functools.reduce(getattr, attributes.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        PROBED[path] = None
    return PROBED[path]


# The short path reads these. Without one, every call goes through `torch.library`.
_dispatch_modes = _probe("torch._C:_len_torch_dispatch_stack")
_transforms_active = _probe("torch._C:_are_functorch_transforms_active")
_profiling = _probe("torch._C:_autograd._profiler_enabled")
_tracing = _probe("torch._C:_is_tracing")
_has_storage = _probe("torch._C:_has_storage")
_is_zero_tensor = _probe("torch._C:TensorBase._is_zerotensor")
_HAS_SHORT_PATH = None not in PROBED.values()

_HAS_DUAL_LEVEL = _probe("torch.autograd.forward_ad:_current_level") is not None
_exclude_key = _probe("torch._C:_SetExcludeDispatchKeyGuard")
_AUTOGRAD_KEYS = [
    _probe(f"torch._C:DispatchKey.{key}")
    for key in ("AutogradFunctionality", "AutogradOther", "ADInplaceOrView")
]
_register_node = _probe("torch.utils._pytree:register_pytree_node")
_AttributeKey = _probe("torch.utils._pytree:GetAttrKey")
_IndexKey = _probe("torch.utils._pytree:SequenceKey")
# Checks a tensor's value when a compiled graph runs. Without it, the graph breaks for a plain `if`.
assert_in_graph = _probe("torch:_assert_async")


def is_watched(tensors: Sequence[Tensor | None]) -> bool:
    """Tell whether a call on tensors of the plain types must still go through `torch.library`.

    It must if a mode, a transform, a tracer or the profiler is on, or a tensor's memory is not its value.
    """
    if not _HAS_SHORT_PATH or _dispatch_modes() or _transforms_active() or _profiling() or _tracing():
        return True
    for each in tensors:
        if each is not None and (
            each.is_neg() or each.is_conj() or not _has_storage(each) or _is_zero_tensor(each)
        ):
            return True
    return has_torch_function_unary(tensors[0])


def is_transformed(tensors: Sequence[Tensor | None]) -> bool:
    """Tell whether a call is inside one of `torch.func`'s transforms."""
    if _transforms_active is not None:
        return _transforms_active()
    if torch.compiler.is_compiling():
        return False
    return any(each is not None and torch.func.debug_unwrap(each) is not each for each in tensors)


def may_have_tangents() -> bool:
    return not _HAS_DUAL_LEVEL or forward_ad._current_level >= 0


def call_with_autograd(function: Callable[[], Result], device: torch.device) -> Result:
    """Call with gradients on, even inside an op, where torch has switched autograd off for the thread."""
    if _exclude_key is not None and all(key is not None for key in _AUTOGRAD_KEYS):
        with contextlib.ExitStack() as stack, torch.enable_grad():
            for key in _AUTOGRAD_KEYS:
                stack.enter_context(_exclude_key(key, False))
            return function()

    def on_new_thread() -> Result:
        with torch.autograd.set_multithreading_enabled(False):  # The device's own thread waits for this one.
            result = function()
        synchronize(device)
        return result

    synchronize = torch.get_device_module(device).synchronize  # The threads may have different streams.
    synchronize(device)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(on_new_thread).result()


def add_onnx_translation(overload: Any, translations: Callable[[], dict[Any, Any]]) -> None:
    """Give the running ONNX export its entry of `translations`, unless the user has passed one.

    Each export makes a registry of its own, which only its frames hold. Without it, the op is not known.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__", "").startswith("torch.onnx."):
            registry = frame.f_locals.get("registry")
            if registry is not None and hasattr(registry, "register_op"):
                if not registry.is_registered(overload) and (translation := translations().get(overload)):
                    registry.register_op(overload, translation)
                return


def has_onnx_symbolic(name: str, opset: int) -> bool:
    """Tell whether the TorchScript exporter knows an op. Without the name, it is taken not to."""
    # The function is public, and its module has moved from version to version.
    registration = torch.onnx.register_custom_op_symbolic.__globals__.get("registration")
    versions = registration and registration.registry.get_function_group(name)
    return versions is not None and versions.get(opset) is not None


def register_container(
    kind: type,
    flatten: Callable[[Any], tuple[list[Any], Any]],
    unflatten: Callable[[Any, Any], Any],
    attribute: str | None,
) -> None:
    """Let `torch.export` see the tensors in a container: in that `attribute`, or else by their numbers.

    Without the names, a program can't take or return the container.
    """

    def flatten_with_keys(value: Any) -> tuple[list[Any], Any]:
        leaves, context = flatten(value)
        keys = [_AttributeKey(attribute)] if attribute else map(_IndexKey, range(len(leaves)))
        return list(zip(keys, leaves, strict=True)), context

    if None not in (_register_node, _AttributeKey, _IndexKey):
        name = f"{kind.__module__}.{kind.__name__}"
        _register_node(
            kind, flatten, unflatten, serialized_type_name=name, flatten_with_keys_fn=flatten_with_keys
        )
