"""The sigmoid focal loss, unreduced. An empty `weight` stands for none."""

from __future__ import annotations

import torch
from torch import Tensor

from mmops import ops
from mmops.compat.mmcv.extension._buffers import add_gradients, fill

__all__ = ["sigmoid_focal_loss_backward", "sigmoid_focal_loss_forward"]


@torch.no_grad()
def sigmoid_focal_loss_forward(
    input: Tensor, target: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    weights = weight if weight.numel() else None
    fill("output", output, ops.sigmoid_focal_loss(input, target, gamma, alpha, weights, "none"))


def sigmoid_focal_loss_backward(
    input: Tensor, target: Tensor, weight: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    args = input, target, weight if weight.numel() else None, gamma, alpha, "sum"
    add_gradients("sigmoid_focal_loss", input.new_ones(()), args, [grad_input.zero_()])
