"""One kernel, with the conversions that fit a call's tensors to it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mmops._core.backend import Backend, Kernel
from mmops._core.conversion import convert_tensor, dtype_name
from mmops._core.errors import KernelResultError
from mmops._core.op import Op

Dtypes = tuple[torch.dtype | None, ...]
_HOST = torch.device("cpu")


@dataclass(frozen=True)
class Route:
    """How a backend serves an op for one type of device and one set of dtypes."""

    op: Op
    backend: Backend
    kernel: Kernel
    dtypes: Dtypes
    via_host: bool
    takes_contiguous_as_is: bool

    def memory_format(self, tensor: Tensor, is_feature: bool) -> torch.memory_format | None:
        """Return the format that the kernel needs `tensor` in, or None if it fits as it is."""
        formats = self.kernel.memory_formats
        if formats[0] is torch.contiguous_format and tensor.is_contiguous():
            return None
        if torch.preserve_format in formats:
            return None
        if not is_feature or tensor.dim() != 4:
            return None if tensor.is_contiguous() else torch.contiguous_format
        for memory_format in formats:
            if tensor.is_contiguous(memory_format=memory_format):
                return None
        return formats[0]

    def fit(self, tensor: Tensor, dtype: torch.dtype | None, is_feature: bool) -> Tensor:
        memory_format = self.memory_format(tensor, is_feature)
        if memory_format is None and tensor.dtype is dtype and not self.via_host:
            return tensor
        return convert_tensor(tensor, dtype, memory_format, _HOST if self.via_host else None)

    def convert(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Return a call's arguments as the kernel declared that it takes them; `args` itself if they are."""
        if self.takes_contiguous_as_is:
            for tensor in args[: len(self.dtypes)]:
                if tensor is not None and not tensor.is_contiguous():
                    break
            else:
                return args
        tensors = [
            tensor if tensor is None else self.fit(tensor, dtype, spec.role == "feature")
            for spec, tensor, dtype in zip(self.op.tensors, args, self.dtypes, strict=False)
        ]
        return (*tensors, *args[len(tensors) :])

    def check(
        self, part: str, result: Any, shape: Sequence[int | None], dtype: torch.dtype, device: torch.device
    ) -> None:
        """Raise unless that `part` of the kernel returned such a tensor. None stands for any size."""
        if not isinstance(result, Tensor):
            raise self.wrong_result(part, "a tensor", type(result).__name__)
        real = result.shape
        if real != shape and (
            len(real) != len(shape)
            or any(size not in (None, its) for size, its in zip(shape, real, strict=True))
        ):
            raise self.wrong_result(part, f"shape {tuple(shape)}".replace("None", "any"), tuple(real))
        if result.dtype != dtype:
            raise self.wrong_result(part, f"dtype {dtype}", result.dtype)
        if result.device != device:
            raise self.wrong_result(part, f"a tensor on device {device}", result.device)

    def wrong_result(self, part: str, expected: str, got: object) -> KernelResultError:
        return KernelResultError(
            f"backend {self.backend.name!r}: its {self.op.name} {part} must return {expected}, got {got}"
        )

    def describe_conversions(self, args: tuple[Any, ...]) -> list[str]:
        steps = []
        for spec, tensor, dtype in zip(self.op.tensors, args, self.dtypes, strict=False):
            if tensor is None:
                continue
            if dtype is not None and dtype != tensor.dtype:
                steps.append(f"{spec.name}: {dtype_name(tensor.dtype)} -> {dtype_name(dtype)}")
            if memory_format := self.memory_format(tensor, spec.role == "feature"):
                name = str(memory_format).removeprefix("torch.")
                steps.append(f"{spec.name}: strides {tensor.stride()} -> {name}")
            if self.via_host:
                steps.append(f"{spec.name}: {tensor.device} -> cpu")
        return steps + self._describe_way_back(args)

    def _describe_way_back(self, args: tuple[Any, ...]) -> list[str]:
        steps = []
        places = {spec.name: at for at, spec in enumerate(self.op.tensors)}
        for number, output in enumerate(self.op.outputs):
            name = f"result {number}" if len(self.op.outputs) > 1 else "result"
            if isinstance(output.like, str):
                made, wanted = self.dtypes[places[output.like]], args[places[output.like]].dtype
                if made is not None and made != wanted:
                    steps.append(f"{name}: {dtype_name(made)} -> {dtype_name(wanted)}")
            if self.via_host:
                steps.append(f"{name}: cpu -> {args[0].device}")
        return steps


def plan_route(op: Op, backend: Backend, device_type: str, dtypes: Dtypes, pinned: bool) -> Route | str:
    """Return how `backend` would serve such a call, or the reason why it can't."""
    emulated = backend.emulated_on == device_type
    if backend.device_type not in (None, device_type) and not (emulated and pinned):
        if emulated:
            return f"serves {device_type} tensors only while pinned"
        return f"serves {backend.device_type} tensors, not {device_type}"
    kernel = backend.find_kernel(op)
    if reason := backend.why_unavailable():
        return f"unavailable: {reason}"
    if kernel is None:
        return f"has no {op.name} kernel"
    targets = _target_dtypes(op, kernel, dtypes)
    if isinstance(targets, str):
        return targets
    via_host = kernel.device == "cpu" and device_type != "cpu"
    as_is = targets == dtypes and not via_host and set(kernel.memory_formats) != {torch.channels_last}
    return Route(op, backend, kernel, targets, via_host, as_is)


def _target_dtypes(op: Op, kernel: Kernel, dtypes: Dtypes) -> Dtypes | str:
    roles = [spec.role if dtype else None for spec, dtype in zip(op.tensors, dtypes, strict=True)]
    features = [dtype for role, dtype in zip(roles, dtypes, strict=True) if dtype and role == "feature"]
    targets: list[torch.dtype | None] = []
    for spec, dtype in zip(op.tensors, dtypes, strict=True):
        if dtype is None or spec.role == "index":
            targets.append(dtype and torch.int64)
            continue
        if spec.role == "feature":
            wanted = functools.reduce(torch.promote_types, features)
            target = _nearest_taken(kernel, wanted)
        else:
            wanted = torch.promote_types(dtype, torch.float32)
            # Beside features, `dtypes` speaks of those, and float32 coordinates always pass.
            target = wanted if features and wanted == torch.float32 else _nearest_taken(kernel, wanted)
            if target is not None and target.itemsize < 4:
                target = torch.float32
        if target is None:
            taken = ", ".join(map(dtype_name, kernel.dtypes or ()))
            return f"takes {taken}, and {spec.name} needs {dtype_name(wanted)}"
        targets.append(target)
    return tuple(targets)


def _nearest_taken(kernel: Kernel, dtype: torch.dtype) -> torch.dtype | None:
    if kernel.dtypes is None or dtype in kernel.dtypes:
        return dtype
    if not dtype.is_floating_point:
        return None
    floats = sorted((each for each in kernel.dtypes if each.is_floating_point), key=lambda f: f.itemsize)
    wider = [each for each in floats if each.itemsize > dtype.itemsize]
    return wider[0] if wider else floats[-1] if floats and kernel.downcast else None
