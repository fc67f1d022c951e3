"""Every use of torch's private API in the dispatcher. Tests in `tests/core/` guard each."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.autograd import forward_ad

_Key = torch._C.DispatchKey
AUTOCAST_KEYS = ("AutocastCPU", "AutocastCUDA", "AutocastXPU", "AutocastMPS", "AutocastPrivateUse1")


def is_traced(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor only stands for one, as under `torch.compile` and `torch.export`."""
    return type(tensor) is not torch.Tensor and is_fake(tensor)


def are_ops_intercepted() -> bool:
    """Tell whether a mode, a transform, the tracer, autocast or the profiler must see this thread's ops."""
    state = torch._C
    return bool(
        state._is_torch_function_mode_enabled()
        or state._len_torch_dispatch_stack()
        or state._are_functorch_transforms_active()
        or state._is_tracing()
        or state._is_any_autocast_enabled()
        or state._autograd._profiler_enabled()
    )


def has_pending_work(tensor: torch.Tensor) -> bool:
    """Tell whether a plain tensor's memory is not its value until torch's dispatcher has seen to it."""
    return tensor.is_neg() or tensor.is_conj() or not torch._C._has_storage(tensor) or tensor._is_zerotensor()


def is_forward_mode_on() -> bool:
    return forward_ad._current_level >= 0


def decompose_while(is_on: Callable[[], bool], overload: Any, replacement: Callable[..., Any]) -> None:
    """Whenever `is_on`, trace `replacement` in the place of an op. Eager calls never come this way."""

    def rule(mode: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if not is_on():
            return mode.__torch_dispatch__(func, types, args, kwargs)
        with mode:
            return replacement(*args)

    # Every graph is made functional before it is exported, also one that was traced and saved earlier.
    torch.library.register_torch_dispatch(overload, FunctionalTensorMode, rule)


def below_autograd() -> Any:
    """Return a context in which dispatch skips autograd."""
    return torch._C._AutoDispatchBelowAutograd()


def without_key(name: str) -> Any:
    """Return a context in which dispatch skips the named key."""
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(getattr(_Key, name)))


@contextlib.contextmanager
def autograd_below_an_op() -> Iterator[None]:
    """Record gradients inside an op's kernel, where torch has switched autograd off."""
    keys = (_Key.AutogradFunctionality, _Key.AutogradOther, _Key.ADInplaceOrView)
    with contextlib.ExitStack() as stack:
        for key in keys:
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        stack.enter_context(torch.enable_grad())
        yield
