"""Binding an op to `torch.library`: its schema, router, fake kernel, autograd and autocast."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from mmops._core import dispatch, execution, torch_private

if TYPE_CHECKING:
    from mmops._core.tensor_op import TensorOp

_library = torch.library.Library("mmops", "FRAGMENT")


def register(op: TensorOp) -> Any:
    """Define `mmops::<op>` and, if it has gradients, the opaque `mmops::<op>_backward`."""
    tensors = [f"Tensor{'?' * spec.optional} {spec.name}" for spec in op.tensors]
    arguments = ", ".join([*tensors, op.options] if op.options else tensors)
    results = "Tensor" if op.single_output else f"({', '.join(['Tensor'] * len(op.outputs))})"
    arity = op.arity

    def route(*args: Any) -> Any:
        return execution.forward(op, args[:arity], _pinned(args, arity))

    def fake(*args: Any) -> Any:
        results = op.empty_results(args[:arity], lambda: torch.library.get_ctx().new_dynamic_size())
        return results[0] if op.single_output else tuple(results)

    overload = _define(op.name, f"({arguments}, str? backend=None) -> {results}", route, fake)
    _register_autocast(op.name, overload, op if op.autocast != "keep" else None)
    if op.differentiable:
        _register_autograd(op, arguments)
    else:
        _register_without_gradient(op.name, overload)
    return overload


def _define(name: str, schema: str, route: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    _library.impl(name, route, "CompositeExplicitAutograd")
    torch.library.register_fake(f"mmops::{name}", fake, lib=_library)
    return getattr(torch.ops.mmops, name).default


def _pinned(args: tuple[Any, ...], position: int) -> str | None:
    return (args[position] if len(args) > position else None) or dispatch.pin.name


def _register_autograd(op: TensorOp, arguments: str) -> None:
    name, arity, tensor_count = f"{op.name}_backward", op.arity, len(op.tensors)

    def route(grad_output: Tensor, *args: Any) -> list[Tensor]:
        return execution.backward(op, grad_output, args[:arity], args[arity], args[arity + 1])

    def fake(grad_output: Tensor, *args: Any) -> list[Tensor]:
        needed = [at for at, need in zip(op.differentiable, args[arity], strict=True) if need]
        return [execution.empty_gradient(args[at]) for at in needed]

    schema = f"(Tensor grad_output, {arguments}, bool[] needs_grad, str? backend) -> Tensor[]"
    backward_overload = _define(name, schema, route, fake)
    _register_autocast(name, backward_overload, None)

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs[:tensor_count])
        ctx.options = inputs[tensor_count:arity]
        ctx.backend = _backend_of_forward(op, inputs)
        if not op.single_output:
            ctx.mark_non_differentiable(*output[1:])

    def backward(ctx: Any, grad_output: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
        needs_grad = [ctx.needs_input_grad[at] for at in op.differentiable]
        grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if any(needs_grad):
            computed = backward_overload(
                grad_output, *ctx.saved_tensors, *ctx.options, needs_grad, ctx.backend
            )
            needed = [at for at in op.differentiable if ctx.needs_input_grad[at]]
            for at, grad in zip(needed, computed, strict=True):
                grads[at] = grad
        return tuple(grads)

    def refuse(ctx: Any, *grads: Any) -> None:
        raise NotImplementedError(f"{op.name} has no second derivative")

    torch.library.register_autograd(f"mmops::{op.name}", backward, setup_context=setup_context, lib=_library)
    torch.library.register_autograd(f"mmops::{name}", refuse, lib=_library)


def _backend_of_forward(op: TensorOp, inputs: tuple[Any, ...]) -> str | None:
    """Name the backend that just served, since backward may run on another thread or outside the pin."""
    if torch_private.is_traced(inputs[0]):
        return inputs[op.arity]  # A graph may outlive this process's registry: it routes when it runs.
    args, pinned = op.without_empty_optionals(inputs[: op.arity]), _pinned(inputs, op.arity)
    route = None if pinned or op.is_trivial(args) else dispatch.choose(op, args, None)[0]
    return route.backend.name if route else pinned


def _register_without_gradient(name: str, overload: Any) -> None:
    def below_autograd(*args: Any) -> Any:
        with torch_private.below_autograd():
            return overload(*args)

    _library.impl(name, below_autograd, "Autograd")


def _register_autocast(name: str, overload: Any, casting: TensorOp | None) -> None:
    """Switch autocast off inside the op, after casting the features of an op that asks for it."""

    def kernel_for(key: str) -> Callable[..., Any]:
        def kernel(*args: Any) -> Any:
            with torch_private.without_key(key):
                return overload(*(_autocast(casting, args) if casting else args))

        return kernel

    for key in torch_private.AUTOCAST_KEYS:
        _library.impl(name, kernel_for(key), key)


def _autocast(op: TensorOp, args: tuple[Any, ...]) -> list[Any]:
    dtype = torch.float32 if op.autocast == "float32" else torch.get_autocast_dtype(args[0].device.type)
    cast = list(args)
    for at, spec in enumerate(op.tensors):
        if spec.role == "feature" and args[at] is not None and args[at].dtype != torch.float64:
            cast[at] = args[at].to(dtype)
    return cast
