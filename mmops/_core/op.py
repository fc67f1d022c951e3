"""The base of everything that the registry routes."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from mmops._core import registry
from mmops._core.arguments import Argument
from mmops._core.backend import Kernel

Function = TypeVar("Function", bound=Callable[..., Any])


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
        """Mark the function that users call. It checks its arguments, then calls this op."""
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
        return args[0].device.type

    def is_trivial(self, args: tuple[Any, ...]) -> bool:
        """Tell whether a call has nothing to compute, and so needs no kernel."""
        return False
