"""An op's place in autograd: what is saved, derivatives of any order, and `torch.func`'s transforms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mmops._core import eager, run, torch_private
from mmops._core.op import Args, Definition, memory_format_of
from mmops._core.select import Route

_PLAIN_OR_NONE = frozenset({*eager.PLAIN_TYPES, type(None)})


@dataclass  # Without slots, since the compiler of older torch keeps a weak reference to it.
class Call:
    """A differentiable call, without its tensors. Backward gets it too.

    Attributes:
        overloads: The op in `torch.library`, and its backward.
        backend: The pin or, once a kernel has run, its backend. None routes backward when it runs.
        route: What served a call that went round `torch.library`.
    """

    op: Definition
    overloads: tuple[Any, Any]
    options: Args
    backend: str | None
    route: Route | None = None


def remember(ctx: Any, call: Call, tensors: Sequence[Any], returned: Any, takes_stand_ins: bool) -> None:
    """Keep in `ctx` what `gradients` needs."""
    op, kept, dropped = call.op, list(tensors), {}
    if takes_stand_ins and op.not_always_saved:
        for at in op.unsaved((*tensors, *call.options)):
            each, kept[at] = kept[at], None
            dropped[at] = each.shape, each.dtype, each.device, memory_format_of(each)
    results = (returned,) if op.single_output else returned
    for at in op.saved_results:
        kept.append(results[at])
    ctx.call, ctx.dropped = call, dropped
    ctx.save_for_backward(*kept)
    if not op.single_output:
        ctx.mark_non_differentiable(
            *[r for at, r in enumerate(results) if at not in op.differentiable_results]
        )


def takes_stand_ins(route: Route | None) -> bool:
    for each in route.kernel.backwards if route else ():  # noqa: SIM110 (a generator costs more)
        if not each.stand_ins:
            return False
    return True


def gradients(
    ctx: Any, grads: Sequence[Tensor], needs_input_grad: Sequence[bool], transformed: bool = False
) -> list[Tensor | None]:
    """Return a gradient or None for each of `needs_input_grad`, which starts at the op's first tensor."""
    call: Call = ctx.call
    op = call.op
    needs_grad = [needs_input_grad[at] for at in op.differentiable]
    results: list[Tensor | None] = [None] * len(needs_input_grad)
    if not any(needs_grad):
        return results
    tensors = list(ctx.saved_tensors)
    for at, (shape, dtype, device, memory_format) in ctx.dropped.items():
        tensors[at] = torch.empty(size=shape, dtype=dtype, device=device, memory_format=memory_format)
    tensors[:0] = grads if op.single_output else [grads[at] for at in op.differentiable_results]
    if transformed or torch.is_grad_enabled() or torch_private.is_transformed(tensors):
        computed = iter(_Derivative.apply(_first_formula(call, needs_grad), *tensors))
    else:
        computed = iter(_first_derivative(call, needs_grad, tensors))
    for at in op.differentiable:
        if needs_input_grad[at]:
            results[at] = next(computed)
    return results


def _first_formula(call: Call, needs_grad: list[bool]) -> _Formula:
    return _Formula(
        compute=lambda *tensors: _first_derivative(call, needs_grad, tensors),
        define=lambda *tensors: _run_backward(call, needs_grad, tensors, True),
    )


def _split(call: Call, tensors: Sequence[Any]) -> tuple[Sequence[Tensor], Args, Sequence[Tensor]]:
    """Return the upstream gradients, the op's arguments and the saved results."""
    start = len(call.op.differentiable_results)
    end = start + len(call.op.tensors)
    return tensors[:start], (*tensors[start:end], *call.options), tensors[end:]


def _first_derivative(call: Call, needs_grad: list[bool], tensors: Sequence[Any]) -> Sequence[Tensor]:
    if (
        call.route is not None
        and not torch.compiler.is_compiling()
        and _PLAIN_OR_NONE.issuperset(map(type, tensors))
        and not torch_private.is_watched(tensors)
    ):
        return _run_backward(call, needs_grad, tensors, False)
    upstream, args, saved = _split(call, tensors)
    return call.overloads[1](*upstream, *args, *saved, needs_grad, call.backend)


@eager.never_compiled
def _run_backward(
    call: Call, needs_grad: list[bool], tensors: Sequence[Any], differentiable: bool
) -> Sequence[Tensor]:
    arguments = call.op, *_split(call, tensors), needs_grad, call.route or call.backend, differentiable
    device_type = "cpu" if tensors[0].is_cpu else eager.autocast_type(tensors[0].device)
    if device_type and torch.is_autocast_enabled(device_type):
        return eager.call_without_autocast(device_type, run.backward, *arguments)
    return run.backward(*arguments)


def detached(returned: Any) -> Any:
    """Autograd refuses changes in place to a view that a kernel made, but not to its detached twin."""
    return returned.detach() if isinstance(returned, Tensor) else tuple([each.detach() for each in returned])


class ShortPath(torch.autograd.Function):
    """A call that goes round `torch.library`. Its backward takes the same route, unasked."""

    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: Tensor | None) -> Any:
        returned, call.route = run.forward(call.op, (*tensors, *call.options), call.backend)
        if call.route is not None:
            call.backend = call.route.backend.name
        returned = detached(returned)
        remember(ctx, call, tensors, returned, takes_stand_ins(call.route))
        return returned

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *gradients(ctx, grads, ctx.needs_input_grad[1:])


class Transformed(torch.autograd.Function):
    """A call inside `torch.func`, which can't differentiate an op of `torch.library`."""

    @staticmethod
    def forward(call: Call, *tensors: Tensor | None) -> Any:
        return call.overloads[0](*tensors, *call.options, call.backend)

    @staticmethod
    def setup_context(ctx: Any, inputs: Args, output: Any) -> None:
        remember(ctx, inputs[0], inputs[1:], output, takes_stand_ins=False)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *gradients(ctx, grads, ctx.needs_input_grad[1:], transformed=True)

    @staticmethod
    def vmap(info: Any, in_dims: Args, *args: Any) -> tuple[Any, int]:
        return _stack_calls(Transformed.apply, info.batch_size, in_dims, args), 0


@dataclass(frozen=True)
class _Formula:
    """A derivative as a function of tensors: once by the quickest means, and once in differentiable calls."""

    compute: Callable[..., Sequence[Tensor]]
    define: Callable[..., Sequence[Tensor]]


class _Derivative(torch.autograd.Function):
    """Computes a formula. Its own backward is another, so that there are derivatives of every order."""

    @staticmethod
    def forward(formula: _Formula, *tensors: Tensor | None) -> tuple[Tensor, ...]:
        return detached(formula.compute(*tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: Args, output: Any) -> None:
        ctx.define = inputs[0].define
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        define, wanted = ctx.define, ctx.needs_input_grad[1:]

        def next_order(*tensors: Tensor) -> Sequence[Tensor]:
            return run.pull_back(define, tensors[: len(wanted)], wanted, tensors[len(wanted) :])

        computed = iter(_Derivative.apply(_Formula(next_order, next_order), *ctx.saved_tensors, *grads))
        return None, *[next(computed) if want else None for want in wanted]

    @staticmethod
    def vmap(info: Any, in_dims: Args, *args: Any) -> tuple[Any, int]:
        return _stack_calls(_Derivative.apply, info.batch_size, in_dims, args), 0


def _stack_calls(function: Callable[..., Any], count: int, dims: Args, args: Args) -> Any:
    """Call a function for each member of a batch. `dims` has each argument's batch axis, or None."""
    columns = [[it] * count if dim is None else it.unbind(dim) for it, dim in zip(args, dims, strict=True)]
    results = [function(*row) for row in zip(*columns, strict=True)]
    if isinstance(results[0], Tensor):
        return torch.stack(results)
    return tuple([torch.stack(column) for column in zip(*results, strict=True)])
