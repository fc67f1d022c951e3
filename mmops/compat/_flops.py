"""Teaches torch's and mmengine's FLOP counters the convolutions and attention, when a counter is imported.

Each formula gives multiply-adds. mmengine reports those, and torch twice as many.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmops._core.registry import get_op
from mmops.compat._hooks import after_import

Shape = Sequence[int]
Shapes = Mapping[str, Shape]


def _convolution(shapes: Shapes, output: Shape) -> int:
    """As for the dense convolution of that shape. Sampling is left out, as its bias is."""
    return math.prod(output) * math.prod(shapes["weight"][1:])


def _sparse_convolution(shapes: Shapes, output: Shape) -> int:
    return math.prod(shapes["sources"]) * math.prod(shapes["weight"][1:])


def _attention(shapes: Shapes, output: Shape) -> int:
    """Four corners for each channel of each sample."""
    return 4 * math.prod(shapes["attention_weights"]) * shapes["value"][3]


class _Formula(NamedTuple):
    multiply_adds: Callable[[Shapes, Shape], int]
    # Backward costs one forward for this tensor's gradient, and one for all the others together.
    apart: str


_FORMULAS = {
    "deform_conv2d": _Formula(_convolution, "weight"),
    "modulated_deform_conv2d": _Formula(_convolution, "weight"),
    "sparse_convolution": _Formula(_sparse_convolution, "weight"),
    "multi_scale_deform_attn": _Formula(_attention, "value"),
}


def _count(name: str, args: Sequence[Any], output: Tensor) -> int:
    tensors = {spec.name: each for spec, each in zip(get_op(name).tensors, args, strict=False)}
    shapes = {key: each.shape for key, each in tensors.items() if each is not None}
    sources = tensors.get("sources")
    if type(sources) is Tensor and not sources.is_meta:  # Where they can be read, only real links count.
        shapes["sources"] = (int((sources >= 0).sum()),)
    return 2 * _FORMULAS[name].multiply_adds(shapes, output.shape)


def _forward(name: str, *args: Any, out_val: Tensor, **_: Any) -> int:
    return _count(name, args, out_val)


def _backward(name: str, grad_output: Tensor, *args: Any, **_: Any) -> int:
    differentiable, needs_grad = [spec.name for spec in get_op(name).tensors if spec.grad], args[-2]
    needed = set(itertools.compress(differentiable, needs_grad))
    passes = {key == _FORMULAS[name].apart for key in needed - {"bias"}}
    return len(passes) * _count(name, args, grad_output)


def _teach_torch(flop_counter: ModuleType) -> None:
    for name in _FORMULAS:
        for suffix, formula in (("", _forward), ("_backward", _backward)):
            operator = getattr(torch.ops.mmops, name + suffix)
            flop_counter.register_flop_formula(operator, get_raw=True)(functools.partial(formula, name))


def _traced(name: str, inputs: Sequence[torch.Value], outputs: Sequence[torch.Value]) -> int:
    def shape(value: Any) -> Shape:
        return value.type().sizes() if value.isCompleteTensor() else ()

    shapes = {spec.name: shape(each) for spec, each in zip(get_op(name).tensors, inputs, strict=False)}
    return _FORMULAS[name].multiply_adds(shapes, shape(outputs[0]))


def _teach_mmengine(analysis: ModuleType) -> None:
    """`get_model_complexity_info` makes its own analyzers, so only their defaults reach it."""
    flops, activations = analysis._DEFAULT_SUPPORTED_FLOP_OPS, analysis._DEFAULT_SUPPORTED_ACT_OPS
    for name in _FORMULAS:
        flops[f"mmops::{name}"] = functools.partial(_traced, name)
        activations[f"mmops::{name}"] = analysis.generic_activation_jit()


after_import("torch.utils.flop_counter", _teach_torch)
after_import("mmengine.analysis.complexity_analysis", _teach_mmengine)
