"""Writing results and gradients to a caller's tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def fill(name: str, buffer: Tensor, result: Tensor) -> None:
    """Write `result` to the first rows of `buffer`, and leave the rest."""
    if buffer.shape[1:] != result.shape[1:] or len(buffer) < len(result):
        raise ValueError(
            f"{name} must have room for a result of shape {tuple(result.shape)}, got {tuple(buffer.shape)}"
        )
    buffer.detach()[: len(result)] = result.detach()


def add_gradients(
    op: str, grad_output: Tensor, args: Sequence[Any], buffers: Sequence[Tensor | None]
) -> None:
    """Run an op's backward on the arguments of its operator, with no forward.

    `buffers` has an entry for each differentiable tensor: where its gradient is added, or None.
    """
    wanted = [each is not None and each.numel() > 0 for each in buffers]
    gradients = iter(getattr(torch.ops.mmops, f"{op}_backward")(grad_output, *args, wanted, None))
    for buffer, is_wanted in zip(buffers, wanted, strict=True):
        if buffer is not None and is_wanted:
            buffer.detach().add_(next(gradients))
