"""Running a call, forward and backward: convert the arguments, call the kernel, check, convert back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mmops._core import select, torch_private
from mmops._core.errors import KernelResultError, KernelUnavailable
from mmops._core.op import Args, Definition, Output, Shape, memory_format_of
from mmops._core.registry import REFERENCE, Backward
from mmops._core.select import Route

Gradients = Sequence[Tensor | None]
_HOST = torch.device("cpu")


def forward(op: Definition, args: Args, pinned: str | None) -> tuple[Any, Route | None]:
    """Return the op's result, or a tuple of its results, and the route if a kernel ran."""
    args, device = op.without_empty_optionals(args), args[0].device
    for at in range(1, len(op.tensors)):
        if args[at] is not None and args[at].device != device:
            name, first = op.tensors[at].name, op.tensors[0].name
            raise ValueError(f"{name} must be on device {device} like {first}, got {args[at].device}")
    if op.check_values is not None and args[0].is_cpu:
        op.check_values(*args)
    if op.is_trivial(args):
        if op.empty is not None:
            return op.empty(*args), None
        zeros = [result.zero_() for result in op.empty_results(args, lambda: 0)]
        return zeros[0] if op.single_output else tuple(zeros), None
    while True:
        route = select.select(op, args, pinned)
        converted = convert_arguments(route, args)
        try:
            returned = route.kernel.function(*converted)
            break
        except KernelUnavailable as error:
            select.mark_unavailable(route, device, error)
    shapes = op.shapes(args)
    if op.single_output:
        return _fit_result(op, route, op.outputs[0], shapes[0], returned, args, converted, device), route
    parts = zip(op.outputs, shapes, _sequence(route, "kernel", returned, len(op.outputs)), strict=True)
    results = tuple([_fit_result(op, route, *part, args, converted, device) for part in parts])
    _check_named_sizes(route, shapes, results)
    return results, route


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
    inputs = [args[at] for at in op.differentiable]
    args = op.without_empty_optionals(args)
    needed = tuple(
        [need and args[at] is not None for need, at in zip(needs_grad, op.differentiable, strict=True)]
    )
    grads: Gradients = [None] * len(inputs)
    if any(needed) and not op.is_trivial(args):
        route = served_by if isinstance(served_by, Route) else select.select(op, args, served_by)
        while True:
            serving, chosen = _pick_backward(route, args, differentiable)
            try:
                grads = _gradients(op, serving, chosen, upstream, args, saved, needed)
                break
            except KernelUnavailable as error:
                if chosen is None:
                    raise
                chosen.unavailable[args[0].device] = str(error)
    return [
        empty_gradient(input).zero_()
        if grad is None
        else convert_tensor(grad, input.dtype, memory_format_of(input), input.device)
        for input, grad, need in zip(inputs, grads, needs_grad, strict=True)
        if need
    ]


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
    converted = convert_arguments(route, args)

    def like_results(tensors: Sequence[Tensor], positions: Sequence[int]) -> list[Tensor]:
        return [
            _fit(route, tensor, op.result_dtype(op.outputs[at], converted), tensor.is_floating_point())
            for tensor, at in zip(tensors, positions, strict=True)
        ]

    upstream = like_results(upstream, op.differentiable_results)
    if chosen is None:
        return _differentiate(op, route, upstream, converted, needed)
    keywords: dict[str, Any] = {"needs_grad": needed} if chosen.takes_needs_grad else {}
    if op.saved_results:
        keywords["saved"] = tuple(like_results(saved, op.saved_results))
    returned = chosen.function(*upstream, *converted, **keywords)
    if isinstance(returned, Tensor):
        returned = (returned, *[None] * (len(needed) - 1))
    elif isinstance(returned, (tuple, list)) and len(returned) == len(op.tensors):
        returned = [returned[at] for at in op.differentiable]
    grads = _sequence(route, "backward", returned, len(needed))
    for at, grad, need in zip(op.differentiable, grads, needed, strict=True):
        if need:
            input, part = converted[at], f"backward, for {op.tensors[at].name},"
            check_result(route, part, grad, input.shape, input.dtype, input.device)
    return [grad if need else None for grad, need in zip(grads, needed, strict=True)]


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
    if route.takes_contiguous_as_is:
        for tensor in args[: len(route.dtypes)]:
            if tensor is not None and not tensor.is_contiguous():
                break
        else:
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
    return convert_tensor(tensor, dtype, memory_format, _HOST if route.via_host else None)


def _fit_result(
    op: Definition,
    route: Route,
    output: Output,
    shape: Shape,
    result: Any,
    args: Args,
    converted: Args,
    device: torch.device,
) -> Tensor:
    """Check one of a kernel's results, and convert it back."""
    made, memory_format = op.result_dtype(output, converted), op.result_format(output, args)
    check_result(route, "kernel", result, shape, made, _HOST if route.via_host else device)
    if converted is args and memory_format is torch.contiguous_format and result.is_contiguous():
        return result
    return convert_tensor(result, op.result_dtype(output, args), memory_format, device)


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
    if memory_format is None or tensor.is_contiguous(memory_format=memory_format):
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
