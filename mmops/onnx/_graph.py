"""The ONNX graph that a lowering writes to, whichever exporter holds it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mmops.onnx._value import Size, Value

Kind = tuple[torch.dtype, int]  # A dtype and a rank.
Step = Callable[..., Sequence[Value]]

_MOST_UNROLLED = 32
# ONNX Runtime has these for float32 alone, and these up to an opset.
_FLOAT32_ONLY = ("Conv", "MaxRoiPool", "NonMaxSuppression", "Softplus")
_LAST_OPSETS = {"MaxRoiPool": 21, "RoiAlign": 21}


class Graph(ABC):
    """Where one call of the op `name` is written."""

    def __init__(self, name: str, opset: int) -> None:
        self.name, self.opset = name, opset
        self._written: dict[tuple[Any, ...], list[Value]] = {}

    @abstractmethod
    def write_node(
        self, operator: str, inputs: Sequence[Any], results: Sequence[Kind], attributes: dict[str, Any]
    ) -> Sequence[Any]:
        """Append a node, and return the handles of its results."""

    @abstractmethod
    def write_loop(
        self, inputs: Sequence[Any], kinds: Sequence[Kind], body: Callable[[Sequence[Any]], Sequence[Any]]
    ) -> Sequence[Any]:
        """Append a Loop. While `body` runs, on handles of `kinds`, nodes go into the Loop."""

    def refuse(self, reason: str) -> NotImplementedError:
        return NotImplementedError(f"{self.name} can't be exported to ONNX: {reason}")

    def require_opset(self, least: int, case: str = "it") -> None:
        if self.opset < least:
            raise self.refuse(f"{case} needs opset {least} or later, not {self.opset}")

    def nodes(
        self, operator: str, inputs: Sequence[Value], results: Sequence[Kind], **attributes: Any
    ) -> list[Value]:
        """Write an operator with several results, unless the very same is there already."""
        if operator in _FLOAT32_ONLY and inputs[0].dtype == torch.float64:
            raise self.refuse(f"it is given float64, and {operator} runs in float32 alone")
        if self.opset > (last := _LAST_OPSETS.get(operator, self.opset)):
            raise self.refuse(f"it needs opset {last} or earlier, since ONNX Runtime has no later {operator}")
        plain = {
            name: each.tolist() if isinstance(each, Tensor) else each for name, each in attributes.items()
        }
        key = (operator, *inputs, *results, repr(plain))
        if key not in self._written:
            handles = self.write_node(operator, [each.handle for each in inputs], results, attributes)
            self._written[key] = self._values(handles, results)
        return self._written[key]

    def node(
        self,
        operator: str,
        *inputs: Value,
        dtype: torch.dtype | None = None,
        rank: int | None = None,
        **attributes: Any,
    ) -> Value:
        """Write an operator. By default its result has the first input's dtype, and the highest rank."""
        kind = dtype or inputs[0].dtype, max(each.rank for each in inputs) if rank is None else rank
        return self.nodes(operator, inputs, [kind], **attributes)[0]

    def constant(self, data: Any, dtype: torch.dtype = torch.int64) -> Value:
        tensor = torch.tensor(data, dtype=dtype, device="cpu")
        return self.node("Constant", dtype=dtype, rank=tensor.dim(), value=tensor)

    def scalar(self, size: Size, dtype: torch.dtype = torch.int64) -> Value:
        return size.to(dtype) if isinstance(size, Value) else self.constant(size, dtype)

    def vector(self, sizes: Sequence[Size]) -> Value:
        if any(isinstance(each, Value) for each in sizes):
            return cat([each[None] if isinstance(each, Value) else self.constant([each]) for each in sizes])
        return self.constant(list(sizes))

    def arange(self, count: Size, dtype: torch.dtype = torch.int64) -> Value:
        if isinstance(count, Value):
            return self.node("Range", self.constant(0), count, self.constant(1), rank=1).to(dtype)
        return self.constant(list(range(count)), dtype)

    def full(self, sizes: Sequence[Size], value: float, dtype: torch.dtype) -> Value:
        return self.constant(value, dtype).expand(*sizes)

    def repeat(self, count: Size, step: Step, *state: Value) -> Sequence[Value]:
        """Replace the state by `step(number, *state)`, `count` times. A few known steps take no Loop."""
        if isinstance(count, Value) or count > _MOST_UNROLLED:
            always = self.constant(True, torch.bool)
            return self.loop(count, always, lambda number, *rest: (number > -1, *step(number, *rest)), *state)
        for number in range(count):
            state = tuple(step(self.constant(number), *state))
        return state

    def loop(self, most: Size, go_on: Value, step: Step, *state: Value) -> list[Value]:
        """While `go_on`, and at most so often, replace it and the state by `step(number, *state)`."""
        kinds = [(torch.int64, 0), (torch.bool, 0), *((each.dtype, each.rank) for each in state)]

        def body(handles: Sequence[Any]) -> list[Any]:
            number, _, *carried = self._values(handles, kinds)
            # A body's results must be its own, and differ from each other.
            return [
                self.write_node("Identity", [each.handle], [kind], {})[0]
                for each, kind in zip(step(number, *carried), kinds[1:], strict=True)
            ]

        inputs = [each.handle for each in (self.scalar(most), go_on, *state)]
        outside = dict(self._written)
        handles = self.write_loop(inputs, kinds, body)
        self._written = outside
        return self._values(handles, kinds[2:])

    def _values(self, handles: Sequence[Any], kinds: Sequence[Kind]) -> list[Value]:
        return [Value(self, handle, *kind) for handle, kind in zip(handles, kinds, strict=True)]


def cat(values: Sequence[Value], axis: int = 0) -> Value:
    return values[0].apply("Concat", *values[1:], axis=axis % values[0].rank)


def stack(values: Sequence[Value], axis: int = 0) -> Value:
    before = [slice(None)] * (axis % (values[0].rank + 1))
    return cat([each[(*before, None)] for each in values], axis)
