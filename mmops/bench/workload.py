"""Declaring what to time."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from mmops.bench import workloads as _package
from mmops.testing import assert_close

Call = Callable[[], Any]


@dataclass(frozen=True)
class Setup:
    """Where a workload runs, and at what multiple of its stated count of RoIs, boxes, queries or images."""

    device: torch.device
    scale: int = 1

    @property
    def batch(self) -> int:
        return 2 if self.device.type == "cpu" else 8


@dataclass
class Peer:
    """Another library's way to do the work.

    Attributes:
        prepare: Imports the library and returns the call to time. Without the library it is left out.
        expects: What its result must equal, if not the result of mmops's timed call.
        races: Whether its threads sometimes spoil its result. It is then compared on one, and timed on all.
        compare: Takes the place of the contest's, for a peer that rounds or orders its results otherwise.
    """

    prepare: Callable[[], Call]
    expects: Call | None = None
    races: bool = False
    compare: Callable[[Any, Any], None] | None = None


@dataclass
class Contest:
    """One workload, with its inputs made.

    Attributes:
        ours: The call through mmops.
        peers: By name.
        inputs: What `ours` reads. Its scratch may be one copy of these, plus 64 MB.
        limit: The name and the call of what bounds the speed, such as a copy of the same bytes.
        compare: Raises unless a peer's result, its first argument, agrees with that of mmops.
        target_of: The peer that the target is stated against, if that need not be the fastest.
    """

    ours: Call
    peers: dict[str, Peer]
    inputs: Sequence[Tensor] = ()
    limit: tuple[str, Call] | None = None
    compare: Callable[[Any, Any], None] = assert_close
    target_of: str | None = None


@dataclass(frozen=True)
class Workload:
    name: str
    build: Callable[[Setup], Contest]
    targets: dict[str, float] = field(default_factory=dict)
    max_growth: float | None = None
    model_of: str | None = None


_workloads: dict[str, Workload] = {}


def workload(
    name: str, *, max_growth: float | None = None, model_of: str | None = None, **targets: float
) -> Callable[[Callable[[Setup], Contest]], Callable[[Setup], Contest]]:
    """Register a function that builds a `Contest`. Torch's generator is seeded before it is called.

    Args:
        name: The op's name, then any variant after a slash: "roi_align/train".
        max_growth: How many times as long it may take at `scale=10`; None if it has no scale.
        model_of: For a whole model, the library that has it. Its memory is the model's, and is not measured.
        targets: For each type of device that it runs on, the least ratio of the fastest peer's time to
            ours: `cpu=8, cuda=2`.
    """

    def register(build: Callable[[Setup], Contest]) -> Callable[[Setup], Contest]:
        _workloads[name] = Workload(name, build, targets, max_growth, model_of)
        return build

    return register


def find_workloads(names: Sequence[str], device_type: str, models: bool = False) -> list[Workload]:
    """Return the workloads of the named ops, or with exactly those names.

    Where none is named, return all; but whole models only with `models`.
    """
    for module in pkgutil.iter_modules(_package.__path__, f"{_package.__name__}."):
        importlib.import_module(module.name)
    known = [each for each in _workloads.values() if device_type in each.targets]
    if not known:
        raise ValueError(f"there are no workloads for {device_type} devices")
    chosen: dict[str, Workload] = {}
    for name in names or [each.name for each in known if models or not each.model_of]:
        matching = [each for each in known if name.lower() in (each.name, each.name.partition("/")[0])]
        if not matching:
            raise ValueError(
                f"unknown workload {name!r}; the workloads are: {', '.join(w.name for w in known)}"
            )
        chosen.update({each.name: each for each in matching})
    return list(chosen.values())


def training(forward: Call, inputs: Sequence[Tensor], upstream: Tensor | Sequence[Tensor]) -> Call:
    """Return a call of `forward` and its backward, which gives the gradients of `inputs`."""
    return lambda: torch.autograd.grad(forward(), inputs, upstream)
