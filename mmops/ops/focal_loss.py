"""Focal loss (Lin et al., Focal Loss for Dense Object Detection, 2017)."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

from mmops._core.op import Output, coordinate, feature, index
from mmops._core.torch_op import TensorOp
from mmops.layout._functions import takes_layouts
from mmops.ops import _exportable
from mmops.ops._checks import INTEGER_DTYPES, as_choice, as_float, check_tensor

__all__ = ["SigmoidFocalLoss", "SoftmaxFocalLoss", "sigmoid_focal_loss", "softmax_focal_loss"]


def _check_labels(target: Tensor, lowest: float, highest: int, allowed: str) -> None:
    if target.numel() == 0:
        return
    least, most = target.aminmax()
    if least.item() < lowest or most.item() > highest:
        row, label = next((r, v) for r, v in enumerate(target.tolist()) if not lowest <= v <= highest)
        raise ValueError(f"target row {row} has label {label}: it must be {allowed}")


def _check_sigmoid_labels(input: Tensor, target: Tensor, *_: Any) -> None:
    classes = input.shape[1]
    _check_labels(target, -1, classes, f"from 0 to {classes}, which is the background, as -1 is")


def _check_tensors(input: Tensor, target: Tensor, weight: Tensor | None, *_: Any) -> None:
    check_tensor("input", input, ("N", "C"))
    check_tensor("target", target, (input.shape[0],), dtypes=INTEGER_DTYPES, beside=input)
    if weight is not None:
        check_tensor("weight", weight, (input.shape[1],), beside=input)


def _options(gamma: Any, alpha: Any, reduction: Any) -> tuple[float, float, str]:
    return (
        as_float("gamma", gamma, 0.0),
        as_float("alpha", alpha, 0.0),
        as_choice("reduction", reduction, ("none", "mean", "sum")),
    )


_sigmoid = TensorOp(
    "sigmoid_focal_loss",
    family="focal_loss",
    tensors=[
        feature("input", "NC", grad=True),
        index("target", "N"),
        coordinate("weight", "C", optional=True),
    ],
    options="float gamma, float alpha, str reduction",
    output=Output("NC", like="input"),
    shape=lambda input, *rest: tuple(input.shape) if rest[-1] == "none" else (),
    check=_check_tensors,
    check_options=_options,
    check_values=_check_sigmoid_labels,
    autocast="float32",
)


@_sigmoid.function
def sigmoid_focal_loss(
    input: Tensor,
    target: Tensor,
    gamma: float = 2.0,
    alpha: float = 0.25,
    weight: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Return `-alpha_t * (1 - p_t) ** gamma * log(p_t)` of each class's own sigmoid, exact at any logit.

    A label out of range raises on the host, and makes its row NaN on an accelerator.

    Args:
        input: Logits, `(N, C)`.
        target: `(N,)`: each row's class, or `C` or -1 for the background.
        gamma: How much to discount what is already classified well. At least 0.
        alpha: The weight of a row's own class. The others have `1 - alpha`.
        weight: `(C,)`. A whole row is multiplied by its label's entry, or by 1. It gets no gradient.
        reduction: "none", "sum", or "mean", which divides the sum by `N`. No rows give 0.

    Returns:
        `(N, C)` or a scalar, in the dtype of `input`. Under autocast, float32.
    """
    return _sigmoid(input, target, weight, *_options(gamma, alpha, reduction))


@takes_layouts("N", input="NC", target="N", weight="C")
def softmax_focal_loss(
    input: Tensor,
    target: Tensor,
    gamma: float = 2.0,
    alpha: float = 0.25,
    weight: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Return `-alpha * (1 - p) ** gamma * log(p)`, where `p` is the softmax at each row's label.

    The arguments are those of `sigmoid_focal_loss`, but there is no background label, and "none" gives
    `(N,)`. A row with a negative label is ignored: it gives 0 and no gradient, and "mean" still counts it.
    In a compiled graph, as on an accelerator, a label past the last class makes its row NaN.
    """
    _check_tensors(input, target, weight)
    gamma, alpha, reduction = _options(gamma, alpha, reduction)
    rows, classes = input.shape
    if target.is_cpu and not torch.compiler.is_compiling():
        _check_labels(target, -math.inf, classes - 1, f"from 0 to {classes - 1}, the last class, or negative")
    labels = target.long().clamp(0, classes - 1)
    precise = torch.promote_types(input.dtype, torch.float32)
    ignored = target < 0
    logits = input.masked_fill(ignored[:, None], 0)  # Padding may hold NaN, which would reach the gradient.
    log_p = logits.log_softmax(1, dtype=precise).gather(1, labels[:, None]).squeeze(1)
    # At p = 1, a gamma below 1 would otherwise give the gradient 0 * inf.
    miss = (-_exportable.expm1(log_p)).clamp(min=torch.finfo(precise).tiny)
    loss = -alpha * miss.pow(gamma) * log_p
    if weight is not None:
        loss = loss * weight.detach()[labels]
    loss = loss.masked_fill(labels != target, math.nan).masked_fill(ignored, 0)
    if reduction != "none":
        loss = loss.sum() / (max(rows, 1) if reduction == "mean" else 1)
    return loss.to(precise if _is_autocast(input) else input.dtype)


def _is_autocast(tensor: Tensor) -> bool:
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


class _FocalLoss(nn.Module):
    def __init__(
        self, gamma: float, alpha: float, weight: Tensor | None = None, reduction: str = "mean"
    ) -> None:
        super().__init__()
        self.gamma, self.alpha, self.reduction = _options(gamma, alpha, reduction)
        self.weight: Tensor | None  # Not on the class, where TorchScript would fail to read it.
        self.register_buffer("weight", weight)

    def extra_repr(self) -> str:
        return f"gamma={self.gamma}, alpha={self.alpha}, reduction={self.reduction}"


class SigmoidFocalLoss(_FocalLoss):
    """`sigmoid_focal_loss` with its options stored, and `weight` as a buffer."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return sigmoid_focal_loss(input, target, self.gamma, self.alpha, self.weight, self.reduction)


class SoftmaxFocalLoss(_FocalLoss):
    """`softmax_focal_loss` with its options stored, and `weight` as a buffer."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return softmax_focal_loss(input, target, self.gamma, self.alpha, self.weight, self.reduction)
