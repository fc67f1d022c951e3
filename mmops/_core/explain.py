"""Showing what the dispatcher would do with a call."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from mmops._core import dispatch, registry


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
    route, refusals = dispatch.choose(definition, call, dispatch.pin.name)
    backend, conversions = (route.backend.name, route.describe_conversions(call)) if route else (None, [])
    return Explanation(definition.name, backend, conversions, refusals, definition.is_trivial(call))
