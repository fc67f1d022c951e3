"""An op's binding to `torch.library`, and the short path round it."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor
from torch.autograd import forward_ad

from mmops import _versions
from mmops._core import autograd, eager, run, select, torch_private
from mmops._core.op import Args, Argument, Definition, Output, diversion
from mmops._core.registry import Kernel
from mmops._core.select import pin

_library = torch.library.Library("mmops", "FRAGMENT")
_AUTOCAST_KEYS = {
    "AutocastCPU": "cpu",
    "AutocastCUDA": "cuda",
    "AutocastXPU": "xpu",
    "AutocastMPS": "mps",
    "AutocastPrivateUse1": "privateuseone",
}
_CAST_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_SCALARS: dict[str, type] = {"int": int, "SymInt": int, "float": float, "bool": bool, "str": str}
# For each option that is a list, its position and the type of its members.
_Lists = list[tuple[int, type]]


class TensorOp(Definition):
    """An op that is registered with `torch.library`, as `torch.ops.mmops.<name>`.

    Calling it dispatches normalised arguments: the tensors, then the options. If a required tensor has
    no elements, no kernel runs and the gradients are zeros. An optional tensor with no elements reaches
    the kernel as None. With `may_fuse=True`, the results may be those of the kernel's `fused` form.
    A declaration that it can't honour raises `ValueError`.

    Args:
        name: The op's name, under which backends register kernels.
        tensors: The tensor arguments, made by `feature`, `coordinate` and `index`.
        options: The other arguments in `torch.library` schema syntax, such as "float scale, int[] at=[0, 0]".
        output: The result, or a tuple of results.
        shape: Takes the arguments and returns the result's shape, or one shape a result. A size that depends
            on the data is None, or a name that it shares with the sizes that equal it.
        family: The module that holds its kernels in each backend, and its samples. Default: `name`.
        check_values: Takes the arguments and raises on bad contents. Runs for host tensors only.
        autocast: Under autocast, whether features stay, become the autocast dtype, or become float32.
        derived_from: An op and a function that turns its kernel into one for this op, for backends that
            have only the former.
        check: Takes the arguments and raises on wrong types, dtypes, devices and sizes, also in a traced or
            exported graph. It is not asked again about what has passed with the same options.
        check_options: Takes the options and raises on wrong ones. Runs where a call may not have come from
            the op's function.
        empty: Takes the arguments and returns the results if a required tensor is empty. Default: zeros.
        waits_for_host: Whether a kernel reads from the device, so that CUDA graphs must leave the op out.
    """

    # Each is told of an op that a tracer may be about to record. `mmops.onnx` adds one.
    before_graph: ClassVar[list[Callable[[TensorOp], None]]] = []

    def __init__(
        self,
        name: str,
        *,
        tensors: Sequence[Argument],
        options: str = "",
        output: Output | tuple[Output, ...],
        shape: Callable[..., Any],
        family: str | None = None,
        check_values: Callable[..., None] | None = None,
        autocast: Literal["keep", "lower", "float32"] = "keep",
        derived_from: tuple[str, Callable[[Kernel], Kernel]] | None = None,
        check: Callable[..., object] | None = None,
        check_options: Callable[..., object] | None = None,
        empty: Callable[..., Any] | None = None,
        waits_for_host: bool = False,
    ) -> None:
        if autocast not in ("keep", "lower", "float32"):
            raise ValueError(f"autocast must be 'keep', 'lower' or 'float32', got {autocast!r}")
        self.autocast = autocast
        self.derived_from = derived_from
        self.check_options = check_options
        self.waits_for_host = waits_for_host
        super().__init__(name, family, tensors, options, output, shape, empty, check, check_values)

    def _bind(self) -> None:
        self.overload = _define_forward(self)
        self.overloads = self.overload, _define_backward(self) if self.differentiable else None

    def __call__(self, *args: Any, may_fuse: bool = False) -> Any:
        if len(args) < self.arity:
            args = self.with_defaults(args)
        if not torch.compiler.is_compiling() or torch_private.is_transformed(args[: len(self.tensors)]):
            return _call_eagerly(self, args, may_fuse)
        if self.check is not None:
            self.check(*args)
        # As an argument, the pin is part of a compiled graph, and so reaches its backward pass too.
        return self.overload(*args) if pin.name is None else self.overload(*args, pin.name)


@eager.never_compiled
def _call_eagerly(op: TensorOp, args: Args, may_fuse: bool) -> Any:
    lists, tensors = _find_lists(op, *map(type, args)), args[: len(op.tensors)]
    if lists is None or diversion.op is op:  # Other calls are checked where they end, in `run.forward`.
        if op.check is not None:
            op.check(*args)
        if diversion.op is op:
            return diversion.answer(args)
    if torch_private.may_have_tangents():
        _refuse_tangents(op, args)
        may_fuse = False  # A fused form would drop them.
    if lists is None or torch_private.is_watched(tensors):
        return _call_library(op, args)
    device_type = "cpu" if args[0].is_cpu else eager.autocast_type(args[0].device)
    if device_type is None:
        return _call_library(op, args)
    if lists:
        passed = list(args)
        for at, member in lists:
            passed[at] = [*map(member, args[at])]
        args = tuple(passed)
    if torch.is_autocast_enabled(device_type):
        return eager.call_without_autocast(device_type, _take_short_path, op, _autocast(op, args))
    return _take_short_path(op, args, may_fuse)


def _call_library(op: TensorOp, args: Args) -> Any:
    tensors, options = args[: len(op.tensors)], args[len(op.tensors) :]
    if op.differentiable and torch_private.is_transformed(tensors):
        return autograd.Transformed.apply(autograd.Call(op, op.overloads, options, pin.name), *tensors)
    _announce(op)
    return op.overload(*args) if pin.name is None else op.overload(*args, pin.name)


def _announce(op: TensorOp) -> None:
    for listener in op.before_graph:
        listener(op)


def _take_short_path(op: TensorOp, args: Args, may_fuse: bool = False) -> Any:
    """Go round `torch.library`, which would take longer than a small call's kernel."""
    count = len(op.tensors)
    if torch.is_grad_enabled():
        for tensor in args[:count]:
            if tensor is not None and tensor.requires_grad:
                if op.differentiable:
                    call = autograd.Call(op, op.overloads, args[count:], pin.name)
                    return autograd.ShortPath.apply(call, *args[:count])
                with torch.no_grad():
                    return run.forward(op, args, pin.name)[0]
    return run.forward(op, args, pin.name, may_fuse)[0]


@functools.cache
def _find_lists(op: TensorOp, *types: type) -> _Lists | None:
    """Return None unless arguments of these types reach a kernel unchanged, but for tuples becoming lists."""
    if len(types) != op.arity:
        return None
    for spec, given in zip(op.tensors, types, strict=False):
        if given not in eager.PLAIN_TYPES and not (spec.optional and given is type(None)):
            return None
    lists = []
    for at, option in enumerate(op.parsed_options, len(op.tensors)):
        if option.type.endswith("?") and types[at] is type(None):
            continue
        declared = re.fullmatch(r"(\w+)(\[\d*\])?\??", option.type)
        if declared is None or declared[1] not in _SCALARS:
            return None
        if declared[2] and types[at] in (list, tuple):
            lists.append((at, _SCALARS[declared[1]]))
        elif declared[2] or types[at] is not _SCALARS[declared[1]]:
            return None
    return lists


def _refuse_tangents(op: TensorOp, args: Args) -> None:
    """`torch.library` would drop them, which reads as a derivative of 0."""
    for at in op.differentiable:
        if args[at] is not None and forward_ad.unpack_dual(args[at]).tangent is not None:
            raise NotImplementedError(f"{op.name} has no forward-mode derivative")


def _autocast(op: TensorOp, args: Args) -> Args:
    if op.autocast == "keep":
        return args
    dtype = torch.float32 if op.autocast == "float32" else torch.get_autocast_dtype(args[0].device.type)
    cast = list(args)
    for at, spec in enumerate(op.tensors):
        if spec.role == "feature" and args[at] is not None and args[at].dtype in _CAST_DTYPES:
            cast[at] = args[at].to(dtype)
    return tuple(cast)


def _with_checked_options(op: TensorOp, args: Args) -> Args:
    """A graph calls an op with whatever it is given, and never through the op's function."""
    args = op.with_defaults(args)[: op.arity]
    if op.check_options is not None:
        op.check_options(*args[len(op.tensors) :])
    return args


def _checked(op: TensorOp, args: Args) -> Args:
    args = _with_checked_options(op, args)
    if op.check is not None:
        op.check(*args)
    return args


def _tensor_schemas(op: TensorOp) -> list[str]:
    return [f"Tensor{'?' * spec.optional} {spec.name}" for spec in op.tensors]


def _define_forward(op: TensorOp) -> Any:
    def named_backend(args: Args) -> str | None:
        return args[op.arity] if len(args) > op.arity else None

    def kernel(*args: Any) -> Any:
        with torch.no_grad():
            returned = run.forward(op, _with_checked_options(op, args), named_backend(args) or pin.name)[0]
        return autograd.detached(returned) if op.differentiable else returned

    def fake(*args: Any) -> Any:
        _announce(op)
        results = op.empty_results(_checked(op, args), lambda: torch.library.get_ctx().new_dynamic_size())
        return results[0] if op.single_output else tuple(results)

    def setup_context(ctx: Any, inputs: Args, output: Any) -> None:
        args, backend, stand_ins = inputs[: op.arity], named_backend(inputs), False
        # A traced graph may outlive this process's registry, so its backward is routed when it runs.
        if all(each is None or type(each) in eager.PLAIN_TYPES for each in args[: len(op.tensors)]):
            given, backend = op.without_empty_optionals(args), backend or pin.name
            route = None if op.is_trivial(given) else select.choose(op, given, backend)[0]
            backend, stand_ins = route.backend.name if route else backend, autograd.takes_stand_ins(route)
        call = autograd.Call(op, op.overloads, args[len(op.tensors) :], backend)
        autograd.remember(ctx, call, args[: len(op.tensors)], output, stand_ins)

    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(autograd.gradients(ctx, grads, ctx.needs_input_grad))

    arguments = ", ".join([*_tensor_schemas(op), *filter(None, [op.options]), "str? backend=None"])
    results = "Tensor" if op.single_output else f"({', '.join(['Tensor'] * len(op.outputs))})"
    overload = _define(op, op.name, f"({arguments}) -> {results}", kernel, fake, lambda a: _autocast(op, a))
    if op.differentiable:
        torch.library.register_autograd(overload, backward, setup_context=setup_context, lib=_library)
    else:
        _library.impl(op.name, torch.library.fallthrough_kernel, "Autograd")
    return overload


def _define_backward(op: TensorOp) -> Any:
    """Define `mmops::<op>_backward`, which compiled graphs hold and can't look into."""
    start = len(op.differentiable_results)
    end = start + op.arity

    def kernel(*given: Any) -> list[Tensor]:
        upstream, args, saved = given[:start], _checked(op, given[start:end]), given[end:-2]
        shapes = op.shapes(args)
        for tensor, at in zip(upstream + saved, op.differentiable_results + op.saved_results, strict=True):
            if not run.fits_shape(tensor, shapes[at]):
                raise ValueError(
                    f"result {at} of {op.name} has shape {tuple(shapes[at])}, "
                    f"but its backward got {tuple(tensor.shape)}"
                )
        with torch.no_grad():
            return run.backward(op, upstream, args, saved, *given[-2:])

    def fake(*given: Any) -> list[Tensor]:
        needed = [at for at, need in zip(op.differentiable, given[-2], strict=True) if need]
        return [run.empty_gradient(given[start + at]) for at in needed]

    arguments = [
        *[f"Tensor grad_output{number or ''}" for number in range(start)],
        *_tensor_schemas(op),
        *[f"{option.type} {option.name}" for option in op.parsed_options],
        *[f"Tensor saved{at}" for at in op.saved_results],
        "bool[] needs_grad, str? backend",
    ]
    name = f"{op.name}_backward"
    overload = _define(op, name, f"({', '.join(arguments)}) -> Tensor[]", kernel, fake, lambda args: args)
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    return overload


def _define(
    op: TensorOp,
    name: str,
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    cast: Callable[[Args], Args],
) -> Any:
    """Define an op that runs with autocast off, after `cast`."""
    tags = torch.Tag.pt2_compliant_tag, _versions.EXACT_STRIDES_TAG
    _library.define(name + schema, tags=tags + _versions.HOST_WAIT_TAGS * op.waits_for_host)
    overload = getattr(torch.ops.mmops, name).default
    _library.impl(name, eager.never_compiled(kernel), "CompositeExplicitAutograd")
    torch.library.register_fake(overload, fake, lib=_library)

    def under_autocast(device_type: str) -> Callable[..., Any]:
        return lambda *args: eager.call_without_autocast(device_type, lambda: overload(*cast(args)))

    for key, device_type in _AUTOCAST_KEYS.items():
        _library.impl(name, eager.never_compiled(under_autocast(device_type)), key)
    return overload
