"""Which ops have an ONNX form, and how a call of one is written."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from mmops._core import registry
from mmops._core.op import Args, Function
from mmops._core.torch_op import TensorOp
from mmops.onnx._graph import Graph
from mmops.onnx._value import ONNX_DTYPES, Value

LEAST_OPSET = 11


class Lowering(NamedTuple):
    write: Callable[..., Any]
    least_opset: int


LOWERINGS: dict[str, Lowering] = {}
REFUSALS: dict[str, str] = {}  # For each op that has no fair form, the reason.


def lowering(name: str, least_opset: int = LEAST_OPSET) -> Callable[[Function], Function]:
    """Register a function that takes a kernel's arguments, with a `Value` for each tensor.

    Its floats are all float32 or all float64, and its indices int64. Its results get the op's dtypes.
    """

    def register(write: Function) -> Function:
        LOWERINGS[name] = Lowering(write, least_opset)
        return write

    return register


def known_ops() -> list[TensorOp]:
    ops = [registry.get_op(name) for name in (*LOWERINGS, *REFUSALS)]
    return [op for op in ops if isinstance(op, TensorOp)]


def lower(graph: Graph, op: TensorOp, args: Args) -> Any:
    """Write a call, and return the handle of its result, or a tuple of them."""
    if op.name in REFUSALS:
        raise graph.refuse(REFUSALS[op.name])
    write, least_opset = LOWERINGS[op.name]
    graph.require_opset(least_opset)
    args = op.with_defaults(args)[: op.arity]  # A pinned backend means nothing to another runtime.
    tensors, options = args[: len(op.tensors)], args[len(op.tensors) :]
    is_double = any(each is not None and each.dtype == torch.float64 for each in tensors)

    def widened(value: Value | None, role: str) -> Value | None:
        if value is None or (role != "index" and not value.dtype.is_floating_point):
            return value
        wide = value.to(torch.int64 if role == "index" else torch.float64 if is_double else torch.float32)
        return Value(graph, wide.handle, wide.dtype, wide.rank, value.fixed_sizes)

    def finished(result: Value, dtype: torch.dtype) -> Any:
        """Cast even to the same dtype, since an exporter names each result, and so needs a new one."""
        cast = {"to": ONNX_DTYPES[dtype]}
        return graph.write_node("Cast", [result.handle], [(dtype, result.rank)], cast)[0]

    written = write(*(widened(it, spec.role) for it, spec in zip(tensors, op.tensors, strict=True)), *options)
    results = zip([written] if op.single_output else written, op.outputs, strict=True)
    handles = tuple(finished(result, op.result_dtype(output, args)) for result, output in results)
    return handles[0] if op.single_output else handles
