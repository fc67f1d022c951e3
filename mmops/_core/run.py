"""Running a call, forward and backward: convert the arguments, call the kernel, check, convert back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mmops._core import plans, select, torch_private
from mmops._core.errors import KernelResultError, KernelUnavailable
from mmops._core.op import Args, Definition, Shape, memory_format_of
from mmops._core.plans import HOST, Expected
from mmops._core.registry import REFERENCE, Backward
from mmops._core.select import Route

Gradients = Sequence[Tensor | None]


def forward(
    op: Definition, args: Args, pinned: str | None, may_fuse: bool = False
) -> tuple[Any, Route | None]:
    """Check a call and run it. Return the op's result or results, and the route if a kernel ran.

    With `may_fuse`, the results may be those of the kernel's fused form.
    """
    plan, sizes = plans.look_up(op, args, pinned)
    shapes, passage = plan.shapes.get(sizes), plan.passage
    if shapes is None and op.check is not None:
        op.check(*args)
    if op.optional:
        args = op.without_empty_optionals(args)
    if passage is None:
        _check_devices(op, args)
    if op.check_values is not None and args[0].is_cpu:
        op.check_values(*args)
    if shapes is None:
        if op.is_trivial(args):
            return _trivial_results(op, args), None
        plan.remember(sizes, shapes := op.shapes(args))
    while True:
        if passage is None or ((refuses := passage.route.kernel.unsupported) and refuses(*args)):
            passage = plans.passage_by(select.select(op, args, pinned), op, args)
            if passage.route.is_first_choice:
                plan.passage = passage
        route, as_is, expected = passage
        try:
            if may_fuse and as_is and route.kernel.fused_function is not None:
                return route.kernel.fused_function(*args), route
            returned = route.kernel.function(*(args if as_is else convert_arguments(route, args)))
            break
        except KernelUnavailable as error:
            select.mark_unavailable(route, args[0].device, error)
            passage = None
    if op.single_output:
        return _fit_result(route, returned, shapes[0], expected[0]), route
    parts = zip(_sequence(route, "kernel", returned, len(op.outputs)), shapes, expected, strict=True)
    results = tuple([_fit_result(route, *part) for part in parts])
    _check_named_sizes(route, shapes, results)
    return results, route


def _check_devices(op: Definition, args: Args) -> None:
    device, first = args[0].device, op.tensors[0].name
    for spec, tensor in zip(op.tensors, args, strict=False):
        if tensor is not None and tensor.device != device:
            raise ValueError(f"{spec.name} must be on device {device} like {first}, got {tensor.device}")


def _trivial_results(op: Definition, args: Args) -> Any:
    if op.empty is not None:
        return op.empty(*args)
    zeros = [result.zero_() for result in op.empty_results(args, lambda: 0)]
    return zeros[0] if op.single_output else tuple(zeros)


def backward(
    op: Definition,
    upstream: Sequence[Tensor],
    args: Args,
    saved: Sequence[Tensor],
    needs_grad: Sequence[bool],
    served_by: Route | str | None,
    differentiable: bool = False,
) -> list[Tensor]:
    """Return the needed gradients, each with its argument's dtype, device and memory format.

    `served_by` is the route of forward or its backend's name. With `differentiable`, autograd follows.
    """
    given, needed = op.without_empty_optionals(args), tuple(needs_grad)
    if op.optional:
        needed = tuple(
            [need and given[op.differentiable[number]] is not None for number, need in enumerate(needed)]
        )
    grads: Gradients = ()
    if any(needed) and (isinstance(served_by, Route) or not op.is_trivial(given)):
        route = served_by if isinstance(served_by, Route) else select.select(op, given, served_by)
        while True:
            serving, chosen = _pick_backward(route, given, differentiable)
            try:
                grads = _gradients(op, serving, chosen, upstream, given, saved, needed)
                break
            except KernelUnavailable as error:
                if chosen is None:
                    raise
                chosen.unavailable[args[0].device] = str(error)
    results = []
    for number, at in enumerate(op.differentiable):
        input, grad = args[at], grads[number] if grads and needed[number] else None
        if grad is not None:
            results.append(convert_tensor(grad, input.dtype, memory_format_of(input), input.device))
        elif needs_grad[number]:
            results.append(empty_gradient(input).zero_())
    return results


def empty_gradient(input: Tensor) -> Tensor:
    return torch.empty_like(input, memory_format=memory_format_of(input))


def _pick_backward(route: Route, args: Args, differentiable: bool) -> tuple[Route, Backward | None]:
    """Return a suitable backward, or else the reference with None for autograd through its kernel."""
    reason = None
    for each in route.kernel.backwards:
        if differentiable and not each.differentiable:
            continue
        if each.unavailable and args[0].device in each.unavailable:
            reason = f"its backward is unavailable on {args[0].device}: {each.unavailable[args[0].device]}"
        elif not each.deterministic and torch.are_deterministic_algorithms_enabled():
            reason = "its backward is not deterministic"
        else:
            return route, each
    if route.backend.name == REFERENCE:
        return route, None
    if reason:
        what = f"the backward of {route.op.name}"
        select.report_fallback(what, route.op.device_type(args), {route.backend.name: reason})
    return _pick_backward(select.select(route.op, args, REFERENCE), args, differentiable)


def _gradients(
    op: Definition,
    route: Route,
    chosen: Backward | None,
    upstream: Sequence[Tensor],
    args: Args,
    saved: Sequence[Tensor],
    needed: tuple[bool, ...],
) -> Gradients:
    """Return a gradient for each differentiable tensor. Those that are not needed may be anything."""
    converted = convert_arguments(route, args)
    upstream = _like_results(op, route, upstream, op.differentiable_results, converted)
    if chosen is None:
        return _differentiate(op, route, upstream, converted, needed)
    keywords: dict[str, Any] = {"needs_grad": needed} if chosen.takes_needs_grad else {}
    if op.saved_results:
        keywords["saved"] = tuple(_like_results(op, route, saved, op.saved_results, converted))
    returned = chosen.function(*upstream, *converted, **keywords)
    if isinstance(returned, Tensor):
        returned = (returned, *[None] * (len(needed) - 1))
    elif isinstance(returned, (tuple, list)) and len(returned) == len(op.tensors):
        returned = [returned[at] for at in op.differentiable]
    grads = _sequence(route, "backward", returned, len(needed))
    for number, at in enumerate(op.differentiable):
        if needed[number]:
            input, part = converted[at], f"backward, for {op.tensors[at].name},"
            check_result(route, part, grads[number], input.shape, input.dtype, input.device)
    return grads


def _like_results(
    op: Definition, route: Route, tensors: Sequence[Tensor], positions: Sequence[int], converted: Args
) -> list[Tensor]:
    """Convert tensors to what the kernel's results at these positions are."""
    fitted = []
    for number, tensor in enumerate(tensors):
        dtype = op.result_dtype(op.outputs[positions[number]], converted)
        fitted.append(_fit(route, tensor, dtype, dtype.is_floating_point))
    return fitted


def _differentiate(
    op: Definition, route: Route, upstream: Sequence[Tensor], args: Args, needed: tuple[bool, ...]
) -> Gradients:
    """Run a kernel made of torch calls again, under autograd."""
    count, unsaved = len(op.tensors), op.unsaved(args)
    tensors = [torch.zeros_like(each) if at in unsaved else each for at, each in enumerate(args[:count])]
    wanted = dict(zip(op.differentiable, needed, strict=True))

    def results(*tensors: Tensor) -> list[Tensor]:
        returned = route.kernel.function(*tensors, *args[count:])
        return [returned] if op.single_output else [returned[at] for at in op.differentiable_results]

    grads = iter(pull_back(results, tensors, [wanted.get(at, False) for at in range(count)], upstream))
    return [next(grads) if need else None for need in needed]


def pull_back(
    function: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Any],
    wanted: Sequence[bool],
    upstream: Sequence[Tensor],
) -> Sequence[Tensor]:
    """Return the gradients of the wanted inputs. While autograd records, they are differentiable too."""
    recording = torch.is_grad_enabled()

    def as_input(tensor: Tensor, want: bool) -> Tensor:
        if recording and tensor.requires_grad:
            return tensor.view_as(tensor)  # One tensor passed twice gets two gradients.
        return tensor.detach().requires_grad_(want)

    def differentiate() -> Sequence[Tensor]:
        given: list[Any] = [
            t if t is None else as_input(t, want) for t, want in zip(inputs, wanted, strict=True)
        ]
        leaves = [each for each, want in zip(given, wanted, strict=True) if want]
        pairs = [pair for pair in zip(function(*given), upstream, strict=True) if pair[0].requires_grad]
        if not pairs:
            return [torch.zeros_like(each) for each in leaves]
        results, grads = zip(*pairs, strict=True)
        return torch.autograd.grad(results, leaves, grads, create_graph=recording, materialize_grads=True)

    return torch_private.call_with_autograd(differentiate, upstream[0].device)


def convert_arguments(route: Route, args: Args) -> Args:
    """Return a call's arguments as the kernel declared that it takes them; `args` itself if they are."""
    if route.takes_as_is(args):
        return args
    tensors = []
    for spec, tensor, dtype in zip(route.op.tensors, args, route.dtypes, strict=False):
        if tensor is not None and dtype is torch.int32 and tensor.dtype is torch.int64:
            tensor = tensor.clamp(-(2**31), 2**31 - 1)  # An index out of range must not wrap into it.
        tensors.append(tensor if tensor is None else _fit(route, tensor, dtype, spec.role == "feature"))
    return (*tensors, *args[len(tensors) :])


def _fit(route: Route, tensor: Tensor, dtype: torch.dtype | None, is_feature: bool) -> Tensor:
    memory_format = route.memory_format(tensor, is_feature)
    if memory_format is None and tensor.dtype is dtype and not route.via_host:
        return tensor
    return convert_tensor(tensor, dtype, memory_format, HOST if route.via_host else None)


def _fit_result(route: Route, result: Any, shape: Shape, expected: Expected) -> Tensor:
    """Check one of a kernel's results, and convert it back."""
    made_dtype, made_on, dtype, device, memory_format = expected
    check_result(route, "kernel", result, shape, made_dtype, made_on)
    if dtype is made_dtype and device is made_on:
        is_plain = memory_format is torch.contiguous_format and result.is_contiguous()
        return result if is_plain else result.contiguous(memory_format=memory_format)
    return convert_tensor(result, dtype, memory_format, device)


def convert_tensor(
    tensor: Tensor,
    dtype: torch.dtype | None = None,
    memory_format: torch.memory_format | None = None,
    device: torch.device | None = None,
) -> Tensor:
    """Change what is named and differs, in the order that moves the fewest bytes."""
    if device is not None and device != tensor.device:
        # Cross between devices in the narrower dtype, and transpose on the device that is not the host.
        narrows = dtype is not None and dtype.itemsize < tensor.dtype.itemsize
        early_format = None if tensor.device.type == "cpu" else memory_format
        tensor = convert_tensor(tensor, dtype if narrows else None, early_format).to(device)
    if dtype is not None and dtype != tensor.dtype:
        return tensor.to(dtype, memory_format=memory_format or torch.preserve_format)
    if memory_format is None or (memory_format is torch.contiguous_format and tensor.is_contiguous()):
        return tensor
    return tensor.contiguous(memory_format=memory_format)


def check_result(
    route: Route, part: str, result: Any, shape: Shape, dtype: torch.dtype, device: torch.device
) -> None:
    """Raise unless that `part` of the kernel returned such a tensor."""
    if not isinstance(result, Tensor):
        raise wrong_result(route, part, "a tensor", type(result).__name__)
    if result.shape != shape and not fits_shape(result, shape):
        expected = tuple([size if isinstance(size, int) else None for size in shape])
        raise wrong_result(route, part, f"shape {expected}".replace("None", "any"), tuple(result.shape))
    if result.dtype != dtype:
        raise wrong_result(route, part, f"dtype {dtype}", result.dtype)
    if result.device != device:
        raise wrong_result(route, part, f"a tensor on device {device}", result.device)


def fits_shape(tensor: Tensor, shape: Shape) -> bool:
    actual = tensor.shape
    if len(actual) != len(shape):
        return False
    for axis, size in enumerate(shape):  # noqa: SIM110 (a generator costs more than the check)
        if isinstance(size, int) and size != actual[axis]:
            return False
    return True


def _check_named_sizes(route: Route, shapes: Sequence[Shape], results: Sequence[Tensor]) -> None:
    sizes: dict[str, int] = {}
    for shape, result in zip(shapes, results, strict=True):
        for name, size in zip(shape, result.shape, strict=True):
            if isinstance(name, str) and sizes.setdefault(name, size) != size:
                raise wrong_result(route, "kernel", f"one number of {name}", f"{sizes[name]} and {size}")


def wrong_result(route: Route, part: str, expected: str, got: object) -> KernelResultError:
    return KernelResultError(
        f"backend {route.backend.name!r}: its {route.op.name} {part} must return {expected}, got {got}"
    )


def _sequence(route: Route, part: str, returned: Any, length: int) -> Sequence[Any]:
    if not isinstance(returned, (tuple, list)) or len(returned) != length:
        got = f"{len(returned)} values" if isinstance(returned, (tuple, list)) else type(returned).__name__
        raise wrong_result(route, part, f"a tuple of {length}", got)
    return returned
