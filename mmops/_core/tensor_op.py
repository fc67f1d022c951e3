"""The definition of an op on tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd import forward_ad

from mmops._core import execution, library, torch_private
from mmops._core.arguments import Argument, Output
from mmops._core.backend import Kernel
from mmops._core.conversion import memory_format_of
from mmops._core.dispatch import pin
from mmops._core.op import Intercepted, Op, probe
from mmops._core.shortcut import Shortcut

Shape = tuple[int | None, ...]


class TensorOp(Op):
    """An op that is registered with `torch.library`, as `torch.ops.mmops.<name>`.

    Calling it dispatches normalised arguments: the tensors, then the options. If a required tensor has
    no elements, the results and gradients are zeros and no kernel runs. An optional tensor with no
    elements reaches the kernel as None.

    Args:
        name: The op's name, under which backends register kernels.
        tensors: The tensor arguments, made by `feature`, `coordinate` and `index`.
        options: The other arguments in `torch.library` schema syntax, such as "int[] size, float scale".
        output: The result, or a tuple of results. The first alone is differentiable.
        shape: Takes the arguments and returns the result's shape, or one shape a result. None stands for
            a size that depends on the data.
        family: The module that holds its kernels in each backend, and its samples. Default: `name`.
        check_values: Takes the arguments and raises on bad contents. Runs for host tensors only.
        autocast: Under autocast, whether features stay, become the autocast dtype, or become float32.
        derived_from: An op and a function that turns its kernel into one for this op, for backends that
            have only the former.
    """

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
    ) -> None:
        super().__init__(name, family)
        self.tensors = tuple(tensors)
        self.options = options
        self.single_output = isinstance(output, Output)
        self.outputs = (output,) if isinstance(output, Output) else output
        self.check_values = check_values
        self.autocast = autocast
        self.derived_from = derived_from
        self.differentiable = tuple(at for at, spec in enumerate(self.tensors) if spec.grad)
        self.arity = len(self.tensors) + (options.count(",") + 1 if options else 0)
        self._shape = shape
        self._positions = {spec.name: at for at, spec in enumerate(self.tensors)}
        self._required = [at for at, spec in enumerate(self.tensors) if not spec.optional]
        self._optional = [at for at, spec in enumerate(self.tensors) if spec.optional]
        self._shortcut = Shortcut([spec.optional for spec in self.tensors], options)
        self.overload = library.register(self)

    def __call__(self, *args: Any) -> Any:
        backend = pin.name
        if not torch.compiler.is_compiling():
            if probe.op is self:
                raise Intercepted(*self.without_empty_optionals(args))
            if torch_private.is_forward_mode_on():
                self._refuse_tangents(args)
            if passed := self._shortcut.arguments(args):
                return execution.forward(self, passed, backend)
        # As an argument, the pin is part of a compiled graph, and so reaches its backward pass too.
        return self.overload(*args) if backend is None else self.overload(*args, backend)

    def _refuse_tangents(self, args: tuple[Any, ...]) -> None:
        """`torch.library` would drop them, which reads as a derivative of 0."""
        for at in self.differentiable:
            if args[at] is not None and forward_ad.unpack_dual(args[at]).tangent is not None:
                raise NotImplementedError(f"{self.name} has no forward-mode derivative")

    def without_empty_optionals(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        for at in self._optional:
            if args[at] is not None and args[at].numel() == 0:
                args = (*args[:at], None, *args[at + 1 :])
        return args

    def is_trivial(self, args: tuple[Any, ...]) -> bool:
        for at in self._required:  # noqa: SIM110 (a generator costs more than the check)
            if args[at].numel() == 0:
                return True
        return False

    def shapes(self, args: tuple[Any, ...]) -> Sequence[Shape]:
        shapes = self._shape(*args)
        return (shapes,) if self.single_output else shapes

    def result_dtype(self, output: Output, args: tuple[Any, ...]) -> torch.dtype:
        return args[self._positions[output.like]].dtype if isinstance(output.like, str) else output.like

    def result_format(self, output: Output, args: tuple[Any, ...]) -> torch.memory_format:
        if output.keeps_format and isinstance(output.like, str):
            return memory_format_of(args[self._positions[output.like]])
        return torch.contiguous_format

    def empty_results(self, args: tuple[Any, ...], unknown_size: Callable[[], Any]) -> list[Tensor]:
        """Allocate the results. All sizes that depend on the data are one and the same."""
        shapes = self.shapes(args)
        unknown = unknown_size() if any(size is None for shape in shapes for size in shape) else 0
        return [
            torch.empty(
                [unknown if size is None else size for size in shape],
                dtype=self.result_dtype(output, args),
                device=args[0].device,
                memory_format=self.result_format(output, args),
            )
            for output, shape in zip(self.outputs, shapes, strict=True)
        ]
