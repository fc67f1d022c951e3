"""The API with which a backend declares its kernels."""

from __future__ import annotations

import dataclasses
import importlib
import importlib.util
import inspect
import warnings
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch

from mmops._core import registry

if TYPE_CHECKING:
    from mmops._core.op import Function, Op

_FORMATS = (torch.contiguous_format, torch.channels_last, torch.preserve_format)


@dataclasses.dataclass(frozen=True)
class Backward:
    """A kernel's gradient function."""

    function: Callable[..., Any]
    deterministic: bool
    takes_needs_grad: bool


@dataclasses.dataclass(eq=False)
class Kernel:
    """A backend's implementation of one op, with what it accepts. Made by `Backend.kernel`."""

    function: Callable[..., Any]
    dtypes: tuple[torch.dtype, ...] | None
    memory_formats: tuple[torch.memory_format, ...]
    unsupported: Callable[..., str | None] | None
    device: str | None
    downcast: bool
    backwards: list[Backward] = dataclasses.field(default_factory=list)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def backward(self, *, deterministic: bool = False) -> Callable[[Function], Function]:
        """Register the gradient function, which takes `grad_output` and then the kernel's arguments.

        It returns a gradient for each differentiable argument, in order. If it has a keyword
        `needs_grad`, that receives a bool for each of them, and it may return None for the unneeded.

        A kernel may have two: the first registered runs, and under `torch.use_deterministic_algorithms`
        the first with `deterministic=True`.
        """

        def register(function: Function) -> Function:
            takes_needs_grad = "needs_grad" in inspect.signature(function).parameters
            self.backwards.append(Backward(function, deterministic, takes_needs_grad))
            return function

        return register


class Backend:
    """A named set of kernels for one type of device.

    Args:
        name: What `use_backend` takes. Letter case is ignored.
        device_type: The `torch.device` type that it serves; None for all.
        priority: The highest wins on its device type. Built-in backends have 0.
        kernels: A module that registers the kernels, imported on first need. If it is a package, its
            submodule named after an op's family is imported when that op is first needed.
        unavailable: Returns why the backend can't run on this machine, or None. Asked once.
        emulated_on: A further device type that it serves only while pinned, as an interpreter would.
    """

    def __init__(
        self,
        name: str,
        device_type: str | None,
        priority: int = 0,
        kernels: str | None = None,
        unavailable: Callable[[], str | None] | None = None,
        emulated_on: str | None = None,
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise ValueError(f"name must be a non-empty string, got {name!r}")
        if not isinstance(device_type, str | None) or ":" in (device_type or ""):
            raise ValueError(f"device_type must be a name such as 'cuda', or None, got {device_type!r}")
        if not isinstance(priority, int | float):
            raise TypeError(f"priority must be a number, got {priority!r}")
        self.name = name.strip().lower()
        self.device_type = device_type and device_type.lower()
        self.priority = priority
        self.emulated_on = emulated_on
        self._module = kernels
        self._unavailable = unavailable
        self._asked = self._broken = False
        self._reason: str | None = None
        self._kernels: dict[str, Kernel] = {}

    def __repr__(self) -> str:
        return f"Backend({self.name!r}, device_type={self.device_type!r}, priority={self.priority})"

    def kernel(
        self,
        op: str,
        *,
        dtypes: torch.dtype | Iterable[torch.dtype] | None = None,
        memory_format: torch.memory_format | Iterable[torch.memory_format] = torch.contiguous_format,
        unsupported: Callable[..., str | None] | None = None,
        device: str | None = None,
        downcast: bool = False,
    ) -> Callable[[Callable[..., Any]], Kernel]:
        """Register a function as this backend's kernel for `op`. It takes the tensors, then the options.

        Args:
            op: The op's name.
            dtypes: The feature dtypes that it takes; None for all. A narrower float is widened.
            memory_format: How it takes 4-D features; of several, the first is converted to. Other tensors
                come contiguous. With `torch.preserve_format`, every tensor comes with the caller's strides.
            unsupported: Takes the kernel's arguments before conversion, and returns a reason to refuse
                the call, or None.
            device: "cpu" asks for the arguments to be copied to the host, and the results back.
            downcast: Lets a float that is wider than all of `dtypes` be narrowed.
        """
        name = registry.get_op(op).name
        formats = (memory_format,) if isinstance(memory_format, torch.memory_format) else (*memory_format,)
        if not formats or any(each not in _FORMATS for each in formats):
            raise ValueError(f"memory_format must be among {_FORMATS}, got {memory_format!r}")
        taken = None if dtypes is None else (dtypes,) if isinstance(dtypes, torch.dtype) else (*dtypes,)
        if taken is not None and not (taken and all(isinstance(each, torch.dtype) for each in taken)):
            raise ValueError(f"dtypes must be one or more torch dtypes, got {dtypes!r}")
        if device not in (None, "cpu", self.device_type):
            raise ValueError(f"device must be 'cpu' or the backend's {self.device_type!r}, got {device!r}")

        def register(function: Callable[..., Any]) -> Kernel:
            if name in self._kernels:
                raise ValueError(f"backend {self.name!r} already has a kernel for {name}")
            kernel = self._kernels[name] = Kernel(function, taken, formats, unsupported, device, downcast)
            registry.routes.clear()
            return kernel

        return register

    def why_unavailable(self) -> str | None:
        """Return why this backend can't run on this machine, or None if it can."""
        if self._unavailable is not None and not self._asked:
            try:
                self._reason = self._unavailable() or None
            except registry.PLUGIN_ERRORS as error:
                self._mark_broken("its availability check", error)
            self._asked = True
        return self._reason

    def _forget_availability(self) -> None:
        self._asked, self._broken, self._reason = False, False, None
        registry.routes.clear()

    def find_kernel(self, op: Op) -> Kernel | None:
        """Return the kernel for `op`, importing it if need be; None if there is none that can run."""
        if self.why_unavailable() is None and self._module is not None:
            try:
                family = f"{self._module}.{op.family}"
                is_package = hasattr(importlib.import_module(self._module), "__path__")
                if is_package and importlib.util.find_spec(family):
                    importlib.import_module(family)
            except registry.PLUGIN_ERRORS as error:
                self._mark_broken(f"importing {self._module}", error)
        if self._reason is not None:
            return None
        if op.name not in self._kernels and op.derived_from is not None:
            base_name, derive = op.derived_from
            if base := self.find_kernel(registry.get_op(base_name)):
                return derive(base)
        return self._kernels.get(op.name)

    def _mark_broken(self, step: str, error: BaseException) -> None:
        self._broken, self._reason = True, f"{step} raised {type(error).__name__}: {error}"
        registry.routes.clear()
        warnings.warn(f"mmops backend {self.name!r} is unavailable: {self._reason}", stacklevel=2)
