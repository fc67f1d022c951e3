"""Replacing an op while the ONNX exporter traces it, and the means to write the replacement."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mmops import _versions, ops  # noqa: F401 (defines the ops)
from mmops._core import registry, torch_private
from mmops._core.op import Function
from mmops._core.torch_op import TensorOp


def lowering(name: str) -> Callable[[Function], Function]:
    """Register a function that takes a kernel's arguments, and computes its result with torch and `node`."""
    op = registry.get_op(name)
    assert isinstance(op, TensorOp)

    def register(lower: Function) -> Function:
        def replacement(*args: Any) -> Tensor:
            args = op.with_defaults(args)[: op.arity]  # A pinned backend means nothing to another runtime.
            result = lower(*args).to(op.result_dtype(op.outputs[0], args))
            return result.contiguous(memory_format=op.result_format(op.outputs[0], args))

        torch_private.decompose_while(_is_exporting, op.overload, replacement)
        return lower

    return register


def _is_exporting() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def node(
    operator: str,
    inputs: Sequence[Tensor | None],
    shape: Sequence[Any],
    dtype: torch.dtype | None = None,
    **attributes: Any,
) -> Tensor:
    """Write one ONNX operator. Its result has the dtype of its first input, unless `dtype` is given."""
    _versions.require_onnx_export()
    first = inputs[0]
    assert first is not None
    result = torch.onnx.ops.symbolic(operator, inputs, attributes, dtype=dtype or first.dtype, shape=shape)
    return result.to(first.device)


def unknown_size(beside: Tensor) -> Any:
    """Return a new symbol for a size that depends on the data, and is at most the length of `beside`.

    It only labels the shape of a `node`. Its value is not that size, so it must not leave the lowering.
    """
    return beside.nonzero().shape[0]


def at_least_float32(*tensors: Tensor | None) -> list[Any]:
    """Return the tensors in one dtype, as ONNX wants them, and wide enough for coordinates."""
    is_double = any(each is not None and each.dtype == torch.float64 for each in tensors)
    return [
        each if each is None else each.to(torch.float64 if is_double else torch.float32) for each in tensors
    ]


def inexpressible(op: str, option: str, reason: str) -> NotImplementedError:
    return NotImplementedError(f"{op} with {option} can't be exported to ONNX: {reason}")
