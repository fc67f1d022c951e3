"""The base of everything that the registry routes."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from mmops._core import registry
from mmops._core.arguments import Argument, Output
from mmops._core.backend import Kernel
from mmops._core.tagging import Function, with_layouts


class _Probe(threading.local):
    op: Op | None = None


probe = _Probe()


class Intercepted(BaseException):
    """Carries an op's normalised arguments out of its public function, before any kernel runs."""


class Op:
    """A named operation for which backends register kernels.

    Most ops are a `TensorOp`. This base serves those that are no `torch.library` op, such as `scatter`.
    """

    tensors: tuple[Argument, ...] = ()
    outputs: tuple[Output, ...] = ()
    # Another op, and a function that makes this op's kernel from that op's kernel.
    derived_from: tuple[str, Callable[[Kernel], Kernel]] | None = None
    public: Callable[..., Any]

    def __init__(self, name: str, family: str | None = None) -> None:
        self.name = name
        self.family = family or name
        registry.register_op(self)

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def function(self, public: Function) -> Function:
        """Mark the function that users call. It checks its arguments, then calls this op.

        The function that comes back also takes a `LayoutTensor` for each parameter that has the name of
        one of the op's tensors, in any axis order, and then tags its results.
        """
        if self.tensors:
            first = self.tensors[0].name
            outputs = [
                (each.layout, each.like if isinstance(each.like, str) else first) for each in self.outputs
            ]
            public = with_layouts(public, {each.name: each.layout for each in self.tensors}, outputs)
        self.public = public
        return public

    def normalise(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Run the public function's checks, and return the arguments that it would dispatch."""
        probe.op = self
        try:
            self.public(*args, **kwargs)
        except Intercepted as call:
            return call.args
        finally:
            probe.op = None
        raise ValueError(f"with these arguments, {self.name} is answered without calling its kernel")

    def device_type(self, args: tuple[Any, ...]) -> str:
        """Return the type of device that a call is routed by."""
        return "cpu" if args[0].is_cpu else args[0].device.type  # The first is several times as quick.

    def is_trivial(self, args: tuple[Any, ...]) -> bool:
        """Tell whether a call has nothing to compute, and so needs no kernel."""
        return False
