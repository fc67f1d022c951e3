"""Showing what the dispatcher would do with a call."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from mmops._core import registry
from mmops._core.op import Args, dtype_name
from mmops._core.select import Route, choose, pin


@dataclass(frozen=True, repr=False)
class Explanation:
    """The dispatcher's decision for one call. Printing it gives a line for each fact.

    Attributes:
        op: The op's name.
        backend: The chosen backend's name; None if the call would raise `NoKernelError`.
        conversions: What would be done to the arguments, and then to the results.
        refusals: The reason of each backend that was passed over.
        trivial: Whether the input is empty, so that no kernel would run.
    """

    op: str
    backend: str | None
    conversions: list[str]
    refusals: dict[str, str]
    trivial: bool

    def __repr__(self) -> str:
        lines = [f"{self.op} -> {self.backend or 'no backend'}"]
        lines += ["  the input is empty, so no kernel runs"] * self.trivial
        lines += [f"  convert {step}" for step in self.conversions]
        lines += [f"  not {name}: {reason}" for name, reason in self.refusals.items()]
        return "\n".join(lines)


def explain(op: str, /, *args: Any, **kwargs: Any) -> Explanation:
    """Tell which backend would serve `op` with these arguments, and why, without running it."""
    definition = registry.get_op(op)
    call = definition.normalise(*args, **kwargs)
    route, refusals = choose(definition, call, pin.name)
    backend, conversions = (
        (route.backend.name, _way_in(route, call) + _way_back(route, call)) if route else (None, [])
    )
    return Explanation(definition.name, backend, conversions, refusals, definition.is_trivial(call))


def _way_in(route: Route, args: Args) -> list[str]:
    steps = []
    for spec, tensor, dtype in zip(route.op.tensors, args, route.dtypes, strict=False):
        if tensor is None:
            continue
        if dtype is not None and dtype != tensor.dtype:
            steps.append(f"{spec.name}: {dtype_name(tensor.dtype)} -> {dtype_name(dtype)}")
        if memory_format := route.memory_format(tensor, spec.role == "feature"):
            name = str(memory_format).removeprefix("torch.")
            steps.append(f"{spec.name}: strides {tensor.stride()} -> {name}")
        if route.via_host:
            steps.append(f"{spec.name}: {tensor.device} -> cpu")
    return steps


def _way_back(route: Route, args: Args) -> list[str]:
    steps = []
    places = {spec.name: at for at, spec in enumerate(route.op.tensors)}
    for number, output in enumerate(route.op.outputs):
        name = f"result {number}" if len(route.op.outputs) > 1 else "result"
        if isinstance(output.like, str):
            made, wanted = route.dtypes[places[output.like]], args[places[output.like]].dtype
            if made is not None and made != wanted:
                steps.append(f"{name}: {dtype_name(made)} -> {dtype_name(wanted)}")
        if route.via_host:
            steps.append(f"{name}: cpu -> {args[0].device}")
    return steps
