"""The gradient of `upfirdn2d` is the op itself, so one kernel serves every derivative."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Pair = Sequence[int]


def differentiate_with_itself(kernel: Any, backend: str) -> None:
    """Register the backward of a backend's `Kernel`, and that which a gradient penalty differentiates."""
    kernel.backward(deterministic=True, stand_ins=True)(lambda *args: kernel(*_adjoint(*args)))
    kernel.backward(deterministic=True, stand_ins=True, differentiable=True)(
        lambda *args: torch.ops.mmops.upfirdn2d(*_adjoint(*args), backend)
    )


def _adjoint(
    grad_output: Tensor, input: Tensor, filter: Tensor, up: Pair, down: Pair, padding: Pair, gain: float
) -> tuple[Any, ...]:
    """Return the arguments with which the op gives its own gradient."""
    padded = []
    for xy, axis in enumerate((-1, -2)):
        before = filter.shape[axis] - 1 - padding[2 * xy]
        needed = (input.shape[axis] - 1) * up[xy] + filter.shape[axis]
        padded += [before, needed - before - grad_output.shape[axis] * down[xy]]
    return grad_output, filter.flip(0, 1), down, up, padded, gain
