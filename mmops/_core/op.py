"""What an op is: its tensors, its options and its results."""

from __future__ import annotations

import ast
import contextlib
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])
Role = Literal["feature", "coordinate", "index"]
Args = tuple[Any, ...]  # A call as it is dispatched: the tensors, then the options.
# A size that depends on the data is None, or a name that it shares with those that equal it.
Shape = Sequence[int | str | None]
Saved = bool | Callable[..., bool]

OPS: dict[str, Op] = {}
NO_DEFAULT: Any = object()


@dataclass(frozen=True)
class Argument:
    """One tensor argument of an op. Its role decides how it is converted for a kernel.

    Its layout has a letter for each axis, in the order in which kernels read them, and `?` where an axis has
    no name. A final `...` stands for any further axes.
    """

    name: str
    role: Role
    layout: str
    grad: bool = False
    optional: bool = False
    saved: Saved = True
    index_dtypes: tuple[torch.dtype, ...] = (torch.int64,)


@dataclass(frozen=True)
class Output:
    """One result of an op.

    Args:
        layout: A letter for each axis; `?` where the axis has no name.
        like: The argument whose dtype it has and, if that is tagged, whose axis order; or the dtype itself.
        keeps_format: Whether it is `channels_last` when that argument is.
        grad: Whether it is differentiable. By default the first result is, and no other.
        saved: Whether a kernel's backward gets it, in the keyword `saved`.
    """

    layout: str
    like: str | torch.dtype
    keeps_format: bool = False
    grad: bool | None = None
    saved: bool = False


def feature(
    name: str, layout: str, *, grad: bool = False, optional: bool = False, saved: Saved = True
) -> Argument:
    """Describe data. A kernel gets all of an op's features in one dtype that it declared.

    `saved` is False if no gradient depends on its values. It may be a function of the op's arguments that
    looks at their sizes and options.
    """
    return Argument(name, "feature", layout, grad, optional, saved)


def coordinate(
    name: str, layout: str, *, grad: bool = False, optional: bool = False, saved: Saved = True
) -> Argument:
    """Describe positions or scores. A kernel gets float64 if the caller passed that, else float32."""
    return Argument(name, "coordinate", layout, grad, optional, saved)


def index(
    name: str,
    layout: str,
    *,
    optional: bool = False,
    saved: Saved = True,
    dtype: torch.dtype | Sequence[torch.dtype] = torch.int64,
) -> Argument:
    """Describe labels or indices. A kernel gets `dtype`; of several, the caller's or else the widest."""
    dtypes = (dtype,) if isinstance(dtype, torch.dtype) else tuple(dtype)
    if not dtypes or any(each not in (torch.int32, torch.int64) for each in dtypes):
        raise ValueError(f"the dtype of {name} must be torch.int32, torch.int64 or both, got {dtype}")
    return Argument(name, "index", layout, False, optional, saved, dtypes)


class Option(NamedTuple):
    """An argument that is no tensor, with its type in `torch.library`'s schema syntax."""

    type: str
    name: str
    default: Any


def parse_options(schema: str) -> list[Option]:
    options = []
    for text in filter(str.strip, re.split(r",(?![^\[]*\])(?=\s*[A-Za-z*])", schema)):
        found = re.fullmatch(r"\s*(\w+[\w\[\]?]*)\s+(\w+)\s*(?:=(.+))?", text)
        if found is None or found[1].startswith("Tensor"):
            raise ValueError(
                f"an option must be 'type name' or 'type name=default', and no tensor, got {text.strip()!r}"
            )
        kind, name, default = found.groups()
        try:
            value = ast.literal_eval(default.strip()) if default else NO_DEFAULT
        except (ValueError, SyntaxError):
            raise ValueError(f"the default of {name} must be a literal, got {default!r}") from None
        if kind.startswith("float") and isinstance(value, (int, list)):
            value = list(map(float, value)) if isinstance(value, list) else float(value)
        options.append(Option(kind, name, value))
    return options


class _Diversion(threading.local):
    op: Op | None = None
    answer: Callable[[Args], Any]


diversion = _Diversion()


@contextlib.contextmanager
def answered_by(op: Op, answer: Callable[[Args], Any]) -> Iterator[None]:
    """In this thread, hand an op's checked arguments to `answer`, and not to a kernel."""
    outer = dict(vars(diversion))
    diversion.op, diversion.answer = op, answer
    try:
        yield
    finally:
        vars(diversion).update({"op": None, **outer})


class _Intercepted(BaseException):
    """Carries an op's arguments out of its public function."""


class Op:
    """A named operation for which backends register kernels.

    Most ops are a `TensorOp`. This base serves those that are no `torch.library` op, such as `scatter`.
    """

    # Each takes an op and its function, and returns what users call instead. `mmops.layout` adds one.
    wrappers: ClassVar[list[Callable[[Op, Any], Any]]] = []

    tensors: tuple[Argument, ...] = ()
    outputs: tuple[Output, ...] = ()
    # Another op, and a function that makes this op's kernel from that op's kernel.
    derived_from: tuple[str, Callable[[Any], Any]] | None = None
    public: Callable[..., Any]

    def __init__(self, name: str, family: str | None = None) -> None:
        if name in OPS:
            raise ValueError(f"an op named {name!r} exists already; the ops are: {', '.join(sorted(OPS))}")
        self.name = name
        self.family = family or name
        self._bind()
        OPS[name] = self

    def _bind(self) -> None:
        """Finish the definition. If this raises, the op is not registered."""

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def function(self, public: Function) -> Function:
        """Mark the function that users call. It normalises its arguments, then calls this op.

        The function that comes back also takes a `LayoutTensor` for each parameter that has the name of
        one of the op's tensors, in any axis order, and then tags its results.
        """
        for wrap in self.wrappers:
            public = wrap(self, public)
        self.public = public
        return public

    def normalise(self, *args: Any, **kwargs: Any) -> Args:
        """Run the public function's checks, and return the arguments that it would dispatch."""

        def intercept(dispatched: Args) -> NoReturn:
            raise _Intercepted(*self.without_empty_optionals(dispatched))

        try:
            with answered_by(self, intercept):
                self.public(*args, **kwargs)
        except _Intercepted as call:
            return call.args
        raise ValueError(f"with these arguments, {self.name} is answered without calling its kernel")

    def device(self, args: Args) -> torch.device:
        """Return the device that a call is routed by."""
        return args[0].device

    def device_type(self, args: Args) -> str:
        return self.device(args).type

    def without_empty_optionals(self, args: Args) -> Args:
        return args

    def is_trivial(self, args: Args) -> bool:
        """Tell whether a call has nothing to compute, and so needs no kernel."""
        return False


class Definition(Op):
    """What follows from a `TensorOp`'s declaration, apart from its binding to torch."""

    def __init__(
        self,
        name: str,
        family: str | None,
        tensors: Sequence[Argument],
        options: str,
        output: Output | Sequence[Output],
        shape: Callable[..., Any],
        empty: Callable[..., Any] | None,
        check: Callable[..., object] | None,
        check_values: Callable[..., None] | None,
    ) -> None:
        self.tensors = tuple(tensors)
        self.options = options
        self.parsed_options = parse_options(options)
        self.arity = len(self.tensors) + len(self.parsed_options)
        self.list_options = [
            at for at, option in enumerate(self.parsed_options, len(self.tensors)) if "[" in option.type
        ]
        self.single_output = isinstance(output, Output)
        self.outputs = (output,) if isinstance(output, Output) else tuple(output)
        self.empty = empty
        self.check = check
        self.check_values = check_values
        self._shape = shape
        self._positions = {spec.name: at for at, spec in enumerate(self.tensors)}
        self._required = [at for at, spec in enumerate(self.tensors) if not spec.optional]
        self.optional = [at for at, spec in enumerate(self.tensors) if spec.optional]
        self.not_always_saved = [
            (at, spec.saved) for at, spec in enumerate(self.tensors) if spec.saved is not True
        ]
        # Positions among the tensors, and then among the results.
        self.differentiable = tuple(at for at, spec in enumerate(self.tensors) if spec.grad)
        self.differentiable_results = tuple(
            at
            for at, each in enumerate(self.outputs)
            if each.grad or (each.grad is None and at == 0 and self.differentiable)
        )
        self.saved_results = tuple(at for at, each in enumerate(self.outputs) if each.saved)
        if fault := self._find_fault(name):
            raise ValueError(f"op {name!r} can't be defined: {fault}")
        super().__init__(name, family)

    def _find_fault(self, name: str) -> str | None:
        if not name.isidentifier() or name != name.lower():
            return "its name must be an identifier in lower case"
        if not self.tensors or self.tensors[0].optional:
            return "its first tensor decides the device, and must be a required one"
        names = [*(each.name for each in self.tensors), *(each.name for each in self.parsed_options)]
        taken = ["backend", *["grad_output", "needs_grad"] * bool(self.differentiable)]
        taken += ["saved"] * bool(self.saved_results)
        if clashes := [each for each in names if [*names, *taken].count(each) > 1]:
            return f"arguments must have different names, and none of {taken}, got {clashes[0]!r}"
        if len(self.outputs) < (1 if self.single_output else 2):
            return "output must be an Output, or a tuple of two or more"
        required = {self.tensors[at].name: self.tensors[at] for at in self._required}
        for at, output in enumerate(self.outputs):
            if isinstance(output.like, torch.dtype):
                is_float = output.like.is_floating_point
            elif output.like in required:
                is_float = required[output.like].role != "index"
            else:
                return f"result {at} must be like a dtype or one of {list(required)}, got {output.like!r}"
            if at in self.differentiable_results and not is_float:
                return f"result {at} holds integers, so it must say grad=False"
        if bool(self.differentiable) != bool(self.differentiable_results):
            return "a gradient needs both a tensor and a result with grad=True"
        return None

    def with_defaults(self, args: Args) -> Args:
        """Return a call's arguments with the options that it left out."""
        if len(args) >= self.arity:
            return args
        missing = self.parsed_options[len(args) - self.arity :]
        if len(args) < len(self.tensors) or any(each.default is NO_DEFAULT for each in missing):
            raise TypeError(f"{self.name} takes {self.arity} arguments, got {len(args)}")
        return (*args, *[list(it) if isinstance(it, list) else it for _, _, it in missing])

    def without_empty_optionals(self, args: Args) -> Args:
        for at in self.optional:
            if args[at] is not None and args[at].numel() == 0:
                args = (*args[:at], None, *args[at + 1 :])
        return args

    def is_trivial(self, args: Args) -> bool:
        for at in self._required:  # noqa: SIM110 (a generator costs more than the check)
            if args[at].numel() == 0:
                return True
        return False

    def unsaved(self, args: Args) -> list[int]:
        """Return the positions of the tensors on whose values no gradient of this call depends."""
        return [
            at for at, saved in self.not_always_saved if args[at] is not None and not (saved and saved(*args))
        ]

    def shapes(self, args: Args) -> Sequence[Shape]:
        shapes = self._shape(*args)
        return (shapes,) if self.single_output else shapes

    def result_dtype(self, output: Output, args: Args) -> torch.dtype:
        return args[self._positions[output.like]].dtype if isinstance(output.like, str) else output.like

    def result_format(self, output: Output, args: Args) -> torch.memory_format:
        if output.keeps_format and isinstance(output.like, str):
            return memory_format_of(args[self._positions[output.like]])
        return torch.contiguous_format

    def empty_results(self, args: Args, unknown_size: Callable[[], Any]) -> list[Tensor]:
        """Allocate the results, with a new `unknown_size` for each independent one."""
        named: dict[str, Any] = {}

        def resolve(size: int | str | None) -> Any:
            if isinstance(size, str):
                return named[size] if size in named else named.setdefault(size, unknown_size())
            return unknown_size() if size is None else size

        return [
            torch.empty(
                [resolve(size) for size in shape],
                dtype=self.result_dtype(output, args),
                device=args[0].device,
                memory_format=self.result_format(output, args),
            )
            for output, shape in zip(self.outputs, self.shapes(args), strict=True)
        ]


def memory_format_of(tensor: Tensor) -> torch.memory_format:
    """Return `channels_last` if the tensor is that and is not also contiguous; else `contiguous_format`."""
    if not tensor.is_contiguous() and tensor.is_contiguous(memory_format=torch.channels_last):
        return torch.channels_last
    return torch.contiguous_format


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
