"""Functions of torch that an ONNX exporter lacks. They are spelt out while it runs, and only then."""

from __future__ import annotations

import torch
from torch import Tensor

from mmops import _versions

_DOUBLINGS = 16


def for_onnx() -> bool:
    return (torch.jit.is_tracing() or _versions.is_exporting()) and torch.onnx.is_in_onnx_export()


def addcdiv(input: Tensor, dividend: Tensor, divisor: Tensor, value: float = 1) -> Tensor:
    if for_onnx():
        return input + value * dividend / divisor
    return torch.addcdiv(input, dividend, divisor, value=value)


def expm1(input: Tensor) -> Tensor:
    return input.exp() - 1 if for_onnx() else input.expm1()


def cummax(input: Tensor, dim: int) -> Tensor:
    """Return the running maxima. An exported axis may have any length up to 65,536."""
    if not for_onnx():
        return input.cummax(dim).values
    positions = torch.arange(input.shape[dim], device=input.device)
    for doubling in range(_DOUBLINGS):
        earlier = positions - (1 << doubling)
        input = input.maximum(input.index_select(dim, earlier * (earlier > 0)))
    return input
