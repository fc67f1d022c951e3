"""The ops that copy tensors to a device. Each is routed by its destination."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mmops._core import select
from mmops._core.eager import never_compiled
from mmops._core.errors import KernelUnavailable
from mmops._core.op import Op, diversion
from mmops._core.run import check_result, wrong_result
from mmops._core.select import Route


class _CopyOp(Op):
    """Its kernel takes a list of tensors, the destination, then any options. It needs no backward."""

    def device(self, args: tuple[Any, ...]) -> torch.device:
        return args[1]

    @never_compiled
    def run_kernel(self, tensors: list[Tensor], *rest: Any) -> tuple[Route, list[Tensor], Any]:
        """Return the route, the tensors as the kernel got them, and what it returned."""
        if diversion.op is self:
            diversion.answer((tensors, *rest))  # Only `normalise` diverts these ops, and it raises.
        given = [each.detach() if each.requires_grad else each for each in tensors]
        while True:
            route = select.select(self, (tensors, *rest), select.pin.name)
            try:
                return route, given, route.kernel.function(given, *rest)
            except KernelUnavailable as error:
                select.mark_unavailable(route, rest[0], error)


class _ScatterOp(_CopyOp):
    def __call__(self, tensors: list[Tensor], device: torch.device) -> list[Tensor]:
        """Return the tensors on `device`."""
        if not tensors:
            return tensors
        route, given, copies = self.run_kernel(tensors, device)
        if not isinstance(copies, list | tuple) or len(copies) != len(tensors):
            got = len(copies) if isinstance(copies, list | tuple) else type(copies).__name__
            raise wrong_result(route, "kernel", f"a list of {len(tensors)} tensors", got)
        if all(map(operator.is_, copies, given)) and _are_on(tensors, device):
            return tensors
        results = []
        for tensor, detached, copy in zip(tensors, given, copies, strict=True):
            if copy is detached and tensor.device == device:
                results.append(tensor)
            else:
                check_result(route, "kernel", copy, tensor.shape, tensor.dtype, device)
                results.append(_with_gradient(copy, [tensor], 0))
        return results


class _GatherOp(_CopyOp):
    def __call__(self, tensors: list[Tensor], device: torch.device, dim: int) -> Tensor:
        """Return the tensors concatenated on `device`. A single one is only moved."""
        route, given, joined = self.run_kernel(tensors, device, dim)
        first, shape = tensors[0], list(tensors[0].shape)
        if len(tensors) > 1:
            shape[dim] = sum(each.shape[dim] for each in tensors)
        check_result(route, "kernel", joined, torch.Size(shape), first.dtype, device)
        if len(tensors) == 1 and joined is given[0]:
            return first
        return _with_gradient(joined, tensors, dim)


scatter_op = _ScatterOp("scatter")
gather_op = _GatherOp("gather", family="scatter")


class _Copied(torch.autograd.Function):
    """Tells autograd that a kernel's result is its sources, concatenated."""

    @staticmethod
    def forward(ctx: Any, boxed: list[Tensor], dim: int, *sources: Tensor) -> Tensor:
        ctx.dim, ctx.sources = dim, [(each.shape, each.device) for each in sources]
        # Boxed, since an input that is returned becomes a view that may not be changed in place.
        return boxed[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        parts: Sequence[Tensor] = [grad]
        if len(ctx.sources) > 1:
            parts = grad.split([shape[ctx.dim] for shape, _ in ctx.sources], ctx.dim)
        wanted = zip(parts, ctx.sources, ctx.needs_input_grad[2:], strict=True)
        return None, None, *(part.to(device) if need else None for part, (_, device), need in wanted)


def _are_on(tensors: list[Tensor], device: torch.device) -> bool:
    if device.type == "cpu":  # Reading `device` makes an object for each tensor.
        return all(map(operator.attrgetter("is_cpu"), tensors))
    return all(each.device == device for each in tensors)


def _with_gradient(result: Tensor, sources: list[Tensor], dim: int) -> Tensor:
    return _Copied.apply([result], dim, *sources) if any(each.requires_grad for each in sources) else result
