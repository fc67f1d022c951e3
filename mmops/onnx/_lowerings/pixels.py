"""Ops that treat each element or pixel alone."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from mmops.onnx._graph import stack
from mmops.onnx._lowering import lowering
from mmops.onnx._value import Value


@lowering("flip")
def flip(x: Value, dims: Sequence[int]) -> Value:
    for dim in dims:
        x = x.flip(dim)
    return x


@lowering("convert_color")
def convert_color(x: Value, dim: int, weights: Sequence[int]) -> Value:
    """`weights` has a row for each result: a factor for each channel and a bias, in units of 2^-15."""
    channels = x.fixed_size(dim)
    if isinstance(channels, Value):
        raise x.graph.refuse("the number of its channels must be fixed")
    planes, results = x.to(torch.int32).unbind(channels, dim), []
    for start in range(0, len(weights), channels + 1):
        terms = (plane * weight for plane, weight in zip(planes, weights[start:], strict=False))
        total = sum(terms, planes[0].like(weights[start + channels] + (1 << 14)))
        results.append((total // (1 << 15)).clamp(0, 255))
    return stack(results, dim)


@lowering("sigmoid_focal_loss")
def sigmoid_focal_loss(
    input: Value, target: Value, weight: Value | None, gamma: float, alpha: float, reduction: str
) -> Value:
    rows, classes = input.shape
    is_label = target[:, None].eq(input.graph.arange(classes))
    wrong = (-input).where(is_label, input)
    loss = (-gamma * (-wrong).apply("Softplus")).apply("Exp") * wrong.apply("Softplus")
    loss = loss * input.like(alpha).where(is_label, 1 - alpha)
    if weight is not None and 0 not in weight.fixed_sizes:
        loss = loss * weight.pad((0, 1), value=1)[target][:, None]
    if reduction == "none":
        return loss
    return loss.sum(1).sum(0) / (rows.maximum(1).to(loss.dtype) if reduction == "mean" else 1)
