"""Running a routed call: convert the arguments, call the kernel, check and convert what it returns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from mmops._core import dispatch, registry, torch_private
from mmops._core.arguments import Output
from mmops._core.backend import Backward
from mmops._core.conversion import convert_tensor, memory_format_of
from mmops._core.route import Route

if TYPE_CHECKING:
    from mmops._core.tensor_op import Shape, TensorOp


def forward(op: TensorOp, args: tuple[Any, ...], pinned: str | None) -> Any:
    """Return the op's result, or a tuple of its results."""
    args, device = op.without_empty_optionals(args), args[0].device
    for at in range(1, len(op.tensors)):
        if args[at] is not None and args[at].device != device:
            name, first = op.tensors[at].name, op.tensors[0].name
            raise ValueError(f"{name} must be on device {device} like {first}, got {args[at].device}")
    if op.check_values is not None and args[0].is_cpu:
        op.check_values(*args)
    if op.is_trivial(args):
        zeros = [result.zero_() for result in op.empty_results(args, lambda: 0)]
        return zeros[0] if op.single_output else tuple(zeros)
    route = dispatch.select(op, args, pinned)
    converted = route.convert(args)
    returned = route.kernel.function(*converted)
    if op.single_output:
        return _fitted(op, route, op.outputs[0], op.shapes(args)[0], returned, args, converted, device)
    parts = zip(
        op.outputs, op.shapes(args), _sequence(route, "kernel", returned, len(op.outputs)), strict=True
    )
    return tuple([_fitted(op, route, *part, args, converted, device) for part in parts])


def _fitted(
    op: TensorOp,
    route: Route,
    output: Output,
    shape: Shape,
    result: Any,
    args: tuple[Any, ...],
    converted: tuple[Any, ...],
    device: torch.device,
) -> Tensor:
    """Check one of a kernel's results, and convert it back."""
    made, memory_format = op.result_dtype(output, converted), op.result_format(output, args)
    route.check("kernel", result, shape, made, converted[0].device if route.via_host else device)
    if converted is args and memory_format is torch.contiguous_format and result.is_contiguous():
        return result
    return convert_tensor(result, op.result_dtype(output, args), memory_format, device)


def backward(
    op: TensorOp, grad_output: Tensor, args: tuple[Any, ...], needs_grad: Sequence[bool], backend: str | None
) -> list[Tensor]:
    """Return the needed gradients, each with its argument's dtype, device and memory format."""
    inputs = [args[at] for at in op.differentiable]
    args = op.without_empty_optionals(args)
    needed = tuple(
        need and args[at] is not None for need, at in zip(needs_grad, op.differentiable, strict=True)
    )
    grads: Sequence[Tensor | None] = [None] * len(inputs)
    if any(needed) and not op.is_trivial(args):
        grads = _kernel_gradients(op, grad_output, args, needed, backend)
    return [
        empty_gradient(input).zero_()
        if grad is None
        else convert_tensor(grad, input.dtype, memory_format_of(input), input.device)
        for input, grad, need in zip(inputs, grads, needs_grad, strict=True)
        if need
    ]


def empty_gradient(input: Tensor) -> Tensor:
    return torch.empty_like(input, memory_format=memory_format_of(input))


def _kernel_gradients(
    op: TensorOp, grad_output: Tensor, args: tuple[Any, ...], needed: tuple[bool, ...], backend: str | None
) -> Sequence[Tensor | None]:
    route = dispatch.select(op, args, backend)
    chosen = _pick_backward(route)
    if chosen is None and route.backend.name != registry.REFERENCE:
        if route.kernel.backwards:
            reason = {route.backend.name: "its backward is not deterministic"}
            dispatch.report_fallback(f"the backward of {op.name}", op.device_type(args), reason)
        route = dispatch.select(op, args, registry.REFERENCE)
        chosen = _pick_backward(route)
    converted = route.convert(args)
    grad_output = route.fit(grad_output, op.result_dtype(op.outputs[0], converted), is_feature=True)
    if chosen is None:
        return _differentiate(op, route, grad_output, converted, needed)

    keywords = {"needs_grad": needed} if chosen.takes_needs_grad else {}
    returned = chosen.function(grad_output, *converted, **keywords)
    if isinstance(returned, Tensor):
        returned = (returned, *[None] * (len(needed) - 1))
    elif isinstance(returned, tuple | list) and len(returned) == len(op.tensors):
        returned = [returned[at] for at in op.differentiable]
    grads = _sequence(route, "backward", returned, len(needed))
    for at, grad, need in zip(op.differentiable, grads, needed, strict=True):
        if need:
            input, part = converted[at], f"backward, for {op.tensors[at].name},"
            route.check(part, grad, input.shape, input.dtype, input.device)
    return [grad if need else None for grad, need in zip(grads, needed, strict=True)]


def _pick_backward(route: Route) -> Backward | None:
    strict = torch.are_deterministic_algorithms_enabled()
    return next((each for each in route.kernel.backwards if each.deterministic or not strict), None)


def _differentiate(
    op: TensorOp, route: Route, grad_output: Tensor, args: tuple[Any, ...], needed: tuple[bool, ...]
) -> list[Tensor | None]:
    """Run a kernel made of torch calls again, under autograd."""
    with torch_private.autograd_below_an_op():
        leaves = [each.detach() if isinstance(each, Tensor) else each for each in args]
        wanted = [
            leaves[at].requires_grad_() for at, need in zip(op.differentiable, needed, strict=True) if need
        ]
        returned = route.kernel.function(*leaves)
        output = returned if op.single_output else returned[0]
        if not output.requires_grad:
            return [None] * len(needed)
        grads = iter(torch.autograd.grad(output, wanted, grad_output, allow_unused=True))
    return [next(grads) if need else None for need in needed]


def _sequence(route: Route, part: str, returned: Any, length: int) -> Sequence[Any]:
    if not isinstance(returned, tuple | list) or len(returned) != length:
        got = f"{len(returned)} values" if isinstance(returned, tuple | list) else type(returned).__name__
        raise route.wrong_result(part, f"a tuple of {length}", got)
    return returned
