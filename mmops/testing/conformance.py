"""The conformance suite: every check, for every op, backend, device and dtype. It needs no test runner."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch

from mmops._core import registry
from mmops._core.conversion import dtype_name
from mmops.testing.checks import NotProvided, Subject, checks_for
from mmops.testing.sample import inputs_of
from mmops.testing.targets import devices_for, why_absent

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
        if not inputs_of(op.name).samples:
            raise AssertionError(f"{op.name} has no samples: register some with mmops.testing.sample_inputs")
        if backend.find_kernel(op) is None or why_absent(backend):
            raise NotProvided(f"{backend.name}: {why_absent(backend) or f'has no {op.name} kernel'}")
        subject = Subject(op, backend.name, torch.device(self.device), self.dtype)
        self.check(subject)


def cases(backends: Iterable[str] = (), ops: Iterable[str] = ()) -> Iterator[Case]:
    """Yield the cases of the named backends and ops; of all, where none is named."""
    chosen = [registry.get_backend(name) for name in backends] or registry.list_backends()
    for op in [registry.get_op(name) for name in ops or registry.list_ops()]:
        for backend in chosen:
            present = [] if why_absent(backend) else [str(device) for device in devices_for(backend)]
            for device in present or [backend.device_type or "any"]:
                every = [
                    Case(op.name, backend.name, device, dtype, check)
                    for dtype in inputs_of(op.name).dtypes
                    for check in checks_for(op, dtype)
                ]
                yield from every if present else every[:1]
