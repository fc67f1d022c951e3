"""Lowerings as symbolic functions for the TorchScript exporter, `dynamo=False`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.onnx import symbolic_opset13

from mmops._core import torch_private
from mmops._core.torch_op import TensorOp
from mmops.onnx import _lowerings  # noqa: F401 (registers them)
from mmops.onnx._graph import Graph, Kind
from mmops.onnx._lowering import LEAST_OPSET, known_ops, lower
from mmops.onnx._value import ONNX_DTYPES, Value

_ATTRIBUTE_SUFFIXES = {int: "i", float: "f", str: "s", list: "i", Tensor: "t"}
# The exporter declares the unknown sizes of two such results equal, and a runtime believes it. After a Concat
# it does not.
_SIZED_BY_DATA = ("NonMaxSuppression", "NonZero", "TopK", "Unique")


def register_symbolics() -> None:
    for op in known_ops():
        name = f"mmops::{op.name}"
        if not torch_private.has_onnx_symbolic(name, LEAST_OPSET):  # The user's own is kept.
            torch.onnx.register_custom_op_symbolic(name, functools.partial(_symbolic, op), 1)
    _allow_unflatten()


@functools.cache
def _allow_unflatten() -> None:
    """The Modules call it. Torch's own translation holds for opset 11, but is registered from 13 on."""
    torch.onnx.register_custom_op_symbolic("aten::unflatten", symbolic_opset13.unflatten, LEAST_OPSET)


def _symbolic(op: TensorOp, context: Any, *handles: Any) -> Any:
    graph, count = _ScriptGraph(op.name, context), len(op.tensors)
    traced = list(context.original_node.inputs())
    tensors = [graph.value(*pair) for pair in zip(handles[:count], traced, strict=False)]
    options = [
        graph.option(each.name, it) for each, it in zip(op.parsed_options, traced[count:], strict=False)
    ]
    # The exporter names a result's unknown sizes after its variable, so two that are `kept` would be equal.
    for result in context.original_node.outputs():
        result.setDebugName(f"{op.name}_{result.unique()}")
    return lower(graph, op, (*tensors, *options))


class _ScriptGraph(Graph):
    def __init__(self, name: str, context: Any) -> None:
        super().__init__(name, context.opset)
        self._context = context

    def value(self, handle: Any, traced: Any) -> Value | None:
        """The trace knows each tensor's type. A script knows only what ONNX has inferred."""
        if traced.node().mustBeNone():
            return None
        known = traced.type() if traced.isCompleteTensor() else handle.type()
        dtype, sizes = known.dtype(), known.varyingSizes()
        if dtype not in ONNX_DTYPES or sizes is None:
            raise self.refuse(f"it is given a tensor of the type {known.str()}")
        return Value(self, handle, dtype, len(sizes), sizes)

    def option(self, name: str, traced: Any) -> Any:
        node = traced.node()
        if node.kind() == "prim::ListConstruct":
            return [self.option(name, each) for each in node.inputs()]
        if node.kind() != "prim::Constant":
            raise self.refuse(f"its {name} is computed by the model, and must be a constant")
        value = traced.toIValue()
        return value.tolist() if isinstance(value, Tensor) else value

    def write_node(
        self, operator: str, inputs: Sequence[Any], results: Sequence[Kind], attributes: dict[str, Any]
    ) -> Sequence[Any]:
        typed = {f"{key}_{_ATTRIBUTE_SUFFIXES[type(it)]}": it for key, it in attributes.items()}
        written = self._context.op(operator, *inputs, outputs=len(results), **typed)
        handles = written if len(results) > 1 else [written]
        if operator in _SIZED_BY_DATA:
            handles = [self._context.op("Concat", each, axis_i=0) for each in handles]
        for handle, kind in zip(handles, results, strict=True):
            if handle.type().dtype() is None or handle.type().dim() is None:
                _set_kind(handle, *kind)
        return handles

    def write_loop(
        self, inputs: Sequence[Any], kinds: Sequence[Kind], body: Callable[[Sequence[Any]], Sequence[Any]]
    ) -> Sequence[Any]:
        handles, outside = self.write_node("Loop", inputs, kinds[2:], {}), self._context
        block = handles[0].node().addBlock()
        self._context = dataclasses.replace(outside, block=block)
        for returned in body([_set_kind(block.addInputToBlock(), *kind) for kind in kinds]):
            block.registerOutput(returned)
        self._context = outside
        return handles


def _set_kind(handle: Any, dtype: torch.dtype, rank: int) -> Any:
    return handle.setType(torch.TensorType.get().with_dtype(dtype).with_sizes([None] * rank))
