"""Lowerings as translations for torch's default exporter."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from onnxscript import evaluator, ir
from torch import Tensor

from mmops import _versions
from mmops._core.torch_op import TensorOp
from mmops.onnx import _lowerings  # noqa: F401 (registers them)
from mmops.onnx._graph import Graph, Kind
from mmops.onnx._lowering import known_ops, lower
from mmops.onnx._value import ONNX_DTYPES, Value

_TORCH_DTYPES = {number: dtype for dtype, number in ONNX_DTYPES.items()}
_serial_numbers = itertools.count()


def translations() -> dict[Any, Callable[..., Any]]:
    _versions.require_torch(2, 8, "exporting mmops's ops to ONNX with dynamo=True")
    return {op.overload: _translation(op) for op in known_ops()}


def _translation(op: TensorOp) -> Callable[..., Any]:
    def translate(*args: Any) -> Any:
        graph = _RecordedGraph(op.name, evaluator.default())
        return lower(graph, op, tuple(graph.value(it) if isinstance(it, ir.Value) else it for it in args))

    return translate


class _RecordedGraph(Graph):
    """Appends to the nodes that the exporter's evaluator records for a call."""

    def __init__(self, name: str, recorder: Any) -> None:
        super().__init__(name, recorder.opset.version)
        self._nodes: list[ir.Node] = recorder.nodes

    def value(self, handle: Any) -> Value:
        if handle.dtype not in _TORCH_DTYPES:
            raise self.refuse(f"it is given {handle.dtype.name.lower()}")
        sizes = [size if isinstance(size, int) else None for size in handle.shape]
        return Value(self, handle, _TORCH_DTYPES[handle.dtype], len(sizes), sizes)

    def write_node(
        self, operator: str, inputs: Sequence[Any], results: Sequence[Kind], attributes: dict[str, Any]
    ) -> Sequence[Any]:
        plain = {
            key: ir.tensor(it.numpy()) if isinstance(it, Tensor) else it for key, it in attributes.items()
        }
        outputs = [self._new_value(*kind) for kind in results]
        name = f"node_{outputs[0].name}"
        self._nodes.append(ir.node(operator, inputs, plain, outputs=outputs, version=self.opset, name=name))
        return outputs

    def write_loop(
        self, inputs: Sequence[Any], kinds: Sequence[Kind], body: Callable[[Sequence[Any]], Sequence[Any]]
    ) -> Sequence[Any]:
        given, outside = [self._new_value(*kind) for kind in kinds], self._nodes
        for value, (_, rank) in zip(given, kinds, strict=True):
            value.shape = ir.Shape([None] * rank)
        self._nodes = []
        returned = body(given)
        inside = ir.Graph(given, returned, nodes=self._nodes, name=f"body_{given[0].name}")
        self._nodes = outside
        return self.write_node("Loop", inputs, kinds[2:], {"body": inside})

    def _new_value(self, dtype: Any, rank: int) -> ir.Value:
        """Name it here, since the names that a graph makes up would clash with those of a Loop's body."""
        name = f"{self.name}_value_{next(_serial_numbers)}"
        return ir.Value(name=name, type=ir.TensorType(ir.DataType(ONNX_DTYPES[dtype])))
