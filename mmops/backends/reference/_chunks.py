"""Bounding the memory of vectorised code, with and without autograd."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

# The elements that one temporary of a chunk may have. Small enough to stay near the processor's cache.
CHUNK_ELEMENTS = 1 << 22


def chunks(count: int, elements_each: int) -> Iterator[slice]:
    """Split `count` items into slices that fit the budget, of at least one item."""
    step = max(CHUNK_ELEMENTS // max(elements_each, 1), 1)
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def summed_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def recomputed(function: Callable[..., Tensor], *args: Any) -> Tensor:
    """Call `function`, keeping none of its temporaries: backward runs it again.

    `torch.utils.checkpoint` does the same, but imports the compiler on first use.
    """
    return _Recomputed.apply(function, *args) if torch.is_grad_enabled() else function(*args)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], *args: Any) -> Tensor:
        ctx.function, ctx.args = function, args
        return function(*args)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        needed, recording = ctx.needs_input_grad[1:], torch.is_grad_enabled()
        with torch.enable_grad():
            # For a second derivative, the arguments stay in their graph.
            args = [
                (a.view_as(a) if recording else a.detach().requires_grad_()) if need else a
                for a, need in zip(ctx.args, needed, strict=True)
            ]
            output = ctx.function(*args)
        wanted = [arg for arg, need in zip(args, needed, strict=True) if need]
        grads = iter(
            torch.autograd.grad(output, wanted, grad_output, create_graph=recording, allow_unused=True)
        )
        return (None, *[next(grads) if need else None for need in needed])
