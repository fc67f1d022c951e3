"""What is worked out once for all calls of one signature.

A signature has two parts, because sizes change from call to call while the rest does not. The dtypes, devices
and memory formats decide the route. With them, the sizes and options decide the checks and the shapes.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from mmops._core import registry
from mmops._core.op import Args, Definition, Shape
from mmops._core.select import Route

MOST_SIZES = 256
HOST = torch.device("cpu")


class Expected(NamedTuple):
    """One result: as the kernel must return it, and as the caller gets it."""

    made_dtype: torch.dtype
    made_on: torch.device
    dtype: torch.dtype
    device: torch.device
    memory_format: torch.memory_format


class Passage(NamedTuple):
    """How the tensors of a call get to a kernel and back."""

    route: Route
    as_is: bool
    results: tuple[Expected, ...]


@dataclass(slots=True)
class Plan:
    """What is known of calls with the same dtypes, devices, memory formats and pin.

    Attributes:
        passage: Set once there is a route that every call tries first.
        shapes: Those of the results, for sizes and options that have passed the op's checks.
    """

    passage: Passage | None = None
    shapes: dict[Hashable, Sequence[Shape]] = field(default_factory=dict)

    def remember(self, sizes: Hashable, shapes: Sequence[Shape]) -> None:
        if len(self.shapes) >= MOST_SIZES:
            self.shapes.clear()
        self.shapes[sizes] = shapes


def look_up(op: Definition, args: Args, pinned: str | None) -> tuple[Plan, Hashable]:
    """Return a call's plan, and its key in `Plan.shapes`."""
    kinds: list[Hashable] = [op, pinned]
    sizes = list(args)
    for at, spec in enumerate(op.tensors):
        tensor = args[at]
        if tensor is None:
            kinds.append(None)
            continue
        sizes[at] = tensor.shape
        if spec.optional and tensor.numel() == 0:
            kinds.append(None)
        elif tensor.layout is not torch.strided:
            kinds.append(tensor.layout)
        elif tensor.is_contiguous():
            kinds += tensor.dtype, tensor.device
        else:
            kinds += tensor.dtype, tensor.device, tensor.is_contiguous(memory_format=torch.channels_last)
    for at in op.list_options:
        if args[at] is not None:
            sizes[at] = tuple(args[at])
    key = tuple(kinds)
    return registry.routes.get(key) or registry.routes.setdefault(key, Plan()), tuple(sizes)


def passage_by(route: Route, op: Definition, args: Args) -> Passage:
    made: dict[object, torch.dtype | None] = {
        spec.name: dtype for spec, dtype in zip(op.tensors, route.dtypes, strict=True)
    }
    device, results = args[0].device, []
    made_on = HOST if route.via_host else device
    for output in op.outputs:
        dtype, memory_format = op.result_dtype(output, args), op.result_format(output, args)
        results.append(Expected(made.get(output.like) or dtype, made_on, dtype, device, memory_format))
    return Passage(route, route.takes_as_is(args), tuple(results))
