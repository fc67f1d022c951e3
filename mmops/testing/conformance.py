"""The conformance suite: every check, for every op, backend, device and dtype. It needs no test runner."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch

from mmops._core import registry
from mmops._core.op import dtype_name
from mmops._core.registry import Backend
from mmops.testing.checks import NotProvided, Subject, checks_for
from mmops.testing.report import Result
from mmops.testing.sample import inputs_of
from mmops.testing.targets import devices, devices_for, why_absent, why_lacking

__all__ = ["Case", "NotProvided", "cases"]


@dataclass(frozen=True)
class Case:
    """One check of one op on one backend, device and dtype."""

    op: str
    backend: str
    device: str
    dtype: torch.dtype
    check: Callable[[Subject], None]

    def __str__(self) -> str:
        return "-".join([self.op, self.backend, self.device, dtype_name(self.dtype), self.check.__name__])

    def run(self) -> None:
        """Raise `AssertionError` on a failure, and `NotProvided` where there is nothing to check."""
        op, backend = registry.get_op(self.op), registry.get_backend(self.backend)
        kernel = backend.find_kernel(op)
        if backend._broken:
            raise AssertionError(f"backend {backend.name!r} is broken: {backend.why_unavailable()}")
        if kernel is None or why_absent(backend):
            raise NotProvided(f"{backend.name}: {why_absent(backend) or f'has no {op.name} kernel'}")
        if not inputs_of(op.name).samples:
            raise AssertionError(f"{op.name} has no samples: register some with mmops.testing.sample_inputs")
        subject = Subject(op, backend.name, torch.device(self.device), self.dtype)
        if reason := why_lacking(subject.device, subject.dtype):
            raise NotProvided(f"{backend.name}: {reason}")
        self.check(subject)

    def result(self, status: str, reason: str = "") -> Result:
        dtype = dtype_name(self.dtype)
        return Result(self.backend, self.device, self.op, dtype, self.check.__name__, status, reason)


def cases(backends: Iterable[str] = (), ops: Iterable[str] = (), device: str | None = None) -> Iterator[Case]:
    """Yield the cases of the named backends and ops; of all, where none is named."""
    named = dict.fromkeys(registry.get_backend(name) for name in backends)
    places = {backend: _places(backend, device) for backend in named or registry.list_backends()}
    for op in dict.fromkeys(registry.get_op(name) for name in ops or registry.list_ops()):
        for backend, present in places.items():
            for place in present or [backend.device_type or "any"]:
                every = [
                    Case(op.name, backend.name, place, dtype, check)
                    for dtype in inputs_of(op.name).dtypes
                    for check in checks_for(op, dtype)
                ]
                yield from every if present else every[:1]


def _places(backend: Backend, wanted: str | None) -> list[str]:
    """Return the devices to check a backend on. `wanted` is a device, or a type of device."""
    if why_absent(backend):
        return []
    usual = devices_for(backend)
    if wanted is None:
        return [str(device) for device in usual]
    by_type = {device.type: str(device) for device in usual}
    choices = {**by_type, **{str(each): str(each) for each in devices() if each.type in by_type}}
    if wanted.lower() not in choices:
        raise ValueError(f"device must be one of {', '.join(choices)} for {backend.name!r}, got {wanted!r}")
    return [choices[wanted.lower()]]
