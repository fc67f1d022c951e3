"""A tensor in an ONNX graph, with torch's operators and methods. Each writes the nodes that compute it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import torch

if TYPE_CHECKING:
    from mmops.onnx._graph import Graph

Operand: TypeAlias = "Value | float"
Size: TypeAlias = "Value | int"

# The numbers of ONNX's `TensorProto.DataType`.
ONNX_DTYPES = {
    torch.float32: 1,
    torch.uint8: 2,
    torch.int8: 3,
    torch.uint16: 4,
    torch.int16: 5,
    torch.int32: 6,
    torch.int64: 7,
    torch.bool: 9,
    torch.float16: 10,
    torch.float64: 11,
    torch.uint32: 12,
    torch.uint64: 13,
    torch.bfloat16: 16,
}
# From which opset on the axes are an input, and no attribute.
_AXES_AS_INPUT = {"Unsqueeze": 13, "ReduceSum": 13, "ReduceMax": 18}
_LAST = 2**63 - 1


@dataclass(frozen=True, eq=False)
class Value:
    """Operands have one dtype, which a Python number takes. Nothing is promoted.

    Attributes:
        handle: The exporter's own object.
        fixed_sizes: For an op's argument, each size that the exporter knows, or None.
    """

    graph: Graph
    handle: Any
    dtype: torch.dtype
    rank: int
    fixed_sizes: Sequence[int | None] = ()

    def size(self, axis: int) -> Value:
        """Return a size as the graph finds it when it runs."""
        return self.graph.node("Shape", self, dtype=torch.int64, rank=1)[axis % self.rank]

    def fixed_size(self, axis: int) -> Size:
        """Return a size that belongs to the model, such as a kernel's: as a number, if that is known."""
        known = self.fixed_sizes[axis] if self.fixed_sizes else None
        return self.size(axis) if known is None else known

    @property
    def shape(self) -> list[Value]:
        return [self.size(axis) for axis in range(self.rank)]

    def apply(self, operator: str, *others: Operand, **attributes: Any) -> Value:
        return self.graph.node(operator, self, *map(self.like, others), **attributes)

    def like(self, other: Operand | Sequence[Any]) -> Value:
        return other if isinstance(other, Value) else self.graph.constant(other, self.dtype)

    def to(self, dtype: torch.dtype) -> Value:
        return self if dtype == self.dtype else self.apply("Cast", dtype=dtype, to=ONNX_DTYPES[dtype])

    def long(self) -> Value:
        return self.to(torch.int64)

    def __add__(self, other: Operand) -> Value:
        return self.apply("Add", other)

    def __sub__(self, other: Operand) -> Value:
        return self.apply("Sub", other)

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Value:
        return self.apply("Mul", other)

    def __truediv__(self, other: Operand) -> Value:
        return self.apply("Div", other)

    def __floordiv__(self, other: Size) -> Value:
        """Divide integers. It rounds towards 0."""
        return self.apply("Div", other)

    def __mod__(self, other: Size) -> Value:
        return self.apply("Mod", other)

    def __matmul__(self, other: Value) -> Value:
        return self.apply("MatMul", other)

    def __neg__(self) -> Value:
        return self * -1

    def __lt__(self, other: Operand) -> Value:
        return self.apply("Less", other, dtype=torch.bool)

    def __gt__(self, other: Operand) -> Value:
        return self.apply("Greater", other, dtype=torch.bool)

    def __le__(self, other: Operand) -> Value:
        return ~(self > other)

    def __ge__(self, other: Operand) -> Value:
        return ~(self < other)

    def eq(self, other: Operand) -> Value:
        return self.apply("Equal", other, dtype=torch.bool)

    def __and__(self, other: Value) -> Value:
        return self.apply("And", other)

    def __or__(self, other: Value) -> Value:
        return self.apply("Or", other)

    def __invert__(self) -> Value:
        return self.apply("Not")

    __radd__, __rmul__ = __add__, __mul__

    def __bool__(self) -> bool:
        raise TypeError("a value in an ONNX graph is not known until the graph runs")

    def abs(self) -> Value:
        return self.apply("Abs")

    def floor(self) -> Value:
        return self.apply("Floor")

    def ceil(self) -> Value:
        return self.apply("Ceil")

    def cos(self) -> Value:
        return self.apply("Cos")

    def sin(self) -> Value:
        return self.apply("Sin")

    def where(self, condition: Value, other: Operand) -> Value:
        return self.graph.node("Where", condition, self, self.like(other), dtype=self.dtype)

    def maximum(self, other: Operand) -> Value:
        # Max and Min take no integers in opset 11.
        return self.apply("Max", other) if self.dtype.is_floating_point else self.where(self > other, other)

    def minimum(self, other: Operand) -> Value:
        return self.apply("Min", other) if self.dtype.is_floating_point else self.where(self < other, other)

    def clamp(self, low: Operand, high: Operand) -> Value:
        return self.maximum(low).minimum(high)

    def sum(self, axis: int) -> Value:
        return self._along("ReduceSum", [axis % self.rank], rank=self.rank - 1, keepdims=0)

    def amax(self, axis: int) -> Value:
        return self._along("ReduceMax", [axis % self.rank], rank=self.rank - 1, keepdims=0)

    def any(self, axis: int) -> Value:
        return self.to(torch.float32).sum(axis) > 0

    def argmax(self, axis: int) -> Value:
        return self.apply("ArgMax", dtype=torch.int64, rank=self.rank - 1, axis=axis % self.rank, keepdims=0)

    def cumsum(self) -> Value:
        return self.apply("CumSum", self.graph.constant(0))

    def topk(self, count: Size, largest: bool) -> list[Value]:
        """Return the first values along the last axis, and their indices. Of equal ones, the lower leads."""
        results = [(self.dtype, self.rank), (torch.int64, self.rank)]
        inputs = [self, self.graph.vector([count])]
        return self.graph.nodes("TopK", inputs, results, axis=self.rank - 1, largest=int(largest))

    def argsort(self) -> Value:
        return self.topk(self.size(-1), largest=False)[1]

    def nonzero(self) -> Value:
        """Return `(rank, count)`."""
        return self.apply("NonZero", dtype=torch.int64, rank=2)

    def reshape(self, *sizes: Size) -> Value:
        """Give -1 for an axis that may be empty, since ONNX reads a 0 as "the size that it had"."""
        return self.apply("Reshape", self.graph.vector(sizes), rank=len(sizes))

    def expand(self, *sizes: Size) -> Value:
        """Broadcast with `sizes`, so that a 1 keeps an axis as it is."""
        return self.apply("Expand", self.graph.vector(sizes), rank=max(self.rank, len(sizes)))

    def permute(self, *axes: int) -> Value:
        return self.apply("Transpose", perm=list(axes))

    def pad(self, *pairs: tuple[int, int], value: float = 0) -> Value:
        """Pad the last axes, each by a pair: before and after."""
        before, after = zip(*[(0, 0)] * (self.rank - len(pairs)), *pairs, strict=True)
        return self.apply("Pad", self.graph.vector([*before, *after]), value)

    def index_select(self, axis: int, indices: Size | Sequence[int]) -> Value:
        """Replace an axis by those of `indices`."""
        at = indices if isinstance(indices, Value) else self.graph.constant(indices)
        return self.apply("Gather", at, rank=self.rank + at.rank - 1, axis=axis % self.rank)

    def gather(self, axis: int, indices: Value) -> Value:
        return self.apply("GatherElements", indices, axis=axis)

    def scatter(self, axis: int, indices: Value, values: Value, **attributes: str) -> Value:
        return self.apply("ScatterElements", indices, values, axis=axis, **attributes)

    def unbind(self, count: int, axis: int = -1) -> list[Value]:
        """Return the first `count` slices across an axis."""
        return [self.index_select(axis, at) for at in range(count)]

    def __getitem__(self, key: Any) -> Value:
        """Index as torch does, but that each Value indexes its own axis."""
        items = list(key) if isinstance(key, tuple) else [key]
        if ... in items:
            at, named = items.index(...), sum(each is not None for each in items) - 1
            items[at : at + 1] = [slice(None)] * (self.rank - named)
        result, axis = self, 0
        for item in items:
            if item is None:
                result, axis = result._along("Unsqueeze", [axis], rank=result.rank + 1), axis + 1
            elif isinstance(item, slice):
                result, axis = result._slice(axis, item), axis + 1
            else:
                result = result.index_select(axis, item)
                axis += item.rank if isinstance(item, Value) else int(isinstance(item, list))
        return result

    def flip(self, axis: int) -> Value:
        return self.apply("Slice", *(self.graph.vector([each]) for each in (-1, -_LAST, axis, -1)))

    def _slice(self, axis: int, part: slice) -> Value:
        if part == slice(None):
            return self
        start, stop = 0 if part.start is None else part.start, _LAST if part.stop is None else part.stop
        return self.apply(
            "Slice", *(self.graph.vector([each]) for each in (start, stop, axis, part.step or 1))
        )

    def _along(self, operator: str, axes: list[int], **attributes: Any) -> Value:
        if self.graph.opset < _AXES_AS_INPUT[operator]:
            return self.apply(operator, axes=axes, **attributes)
        return self.apply(operator, self.graph.vector(axes), **attributes)
