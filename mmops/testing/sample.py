"""Declaring the inputs that the conformance suite runs an op on."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from mmops._core import registry

FLOAT_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


class Make:
    """Makes a sample's tensors on the device and in the dtype under test, the same on every run.

    With `widen`, features hold the same values as float64. The suite computes what it expects from those.
    """

    def __init__(self, device: torch.device | str, dtype: torch.dtype, widen: bool = False) -> None:
        self.device, self.dtype, self.widen = torch.device(device), dtype, widen
        self.generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        """Draw float64 values on the host, to be shaped and passed to `feature` or `coordinate`."""
        return torch.randn(shape, dtype=torch.float64, generator=self.generator)

    def uniform(self, *shape: int, low: float = 0.0, high: float = 1.0) -> Tensor:
        return torch.rand(shape, dtype=torch.float64, generator=self.generator) * (high - low) + low

    def feature(self, values: Any) -> Tensor:
        """Return `values` in the dtype under test."""
        tensor = torch.as_tensor(values, dtype=torch.float64).to(self.dtype)
        return (tensor.double() if self.widen and self.dtype.is_floating_point else tensor).to(self.device)

    def coordinate(self, values: Any, dtype: torch.dtype | None = None) -> Tensor:
        """Return `values` as float64 if that is under test and else as float32, unless `dtype` is given."""
        dtype = dtype or (torch.float64 if self.dtype == torch.float64 else torch.float32)
        return torch.as_tensor(values, dtype=torch.float64).to(dtype).to(self.device)

    def index(self, values: Any, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.as_tensor(values).to(dtype).to(self.device)


@dataclass
class Sample:
    """A valid call of an op's public function. Keep it tiny, unless it says that it is `large`.

    Attributes:
        name: What the call is about.
        args: Positional arguments. Each differentiable tensor among them is checked for its gradient.
        kwargs: Keyword arguments.
        expected: The result, if it is known without running `reference`.
        same_as: The name of another sample whose result and gradients this one must have.
        host_raises: A pattern of the error that the call raises for host tensors. On another device the
            result must be `expected`.
        smooth: False where finite differences can't confirm the gradient, as at a tie or beside a NaN.
        large: True for one that crosses a kernel's tiles and blocks. Only its values are checked.
    """

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    expected: Any = None
    same_as: str | None = None
    host_raises: str | None = None
    smooth: bool = True
    large: bool = False


@dataclass
class ErrorInput:
    """A call that must raise `error`, with a message in which the regular expression `match` is found."""

    name: str
    args: tuple[Any, ...]
    error: type[Exception]
    match: str
    kwargs: dict[str, Any] = field(default_factory=dict)


SampleBuilder = Callable[[Make], Iterable[Sample]]
ErrorBuilder = Callable[[Make], Iterable[ErrorInput]]


@dataclass
class OpInputs:
    """All that has been registered for one op."""

    samples: list[SampleBuilder] = field(default_factory=list)
    errors: list[ErrorBuilder] = field(default_factory=list)
    dtypes: tuple[torch.dtype, ...] = FLOAT_DTYPES

    def build_samples(self, make: Make) -> dict[str, Sample]:
        built = [sample for builder in self.samples for sample in builder(make)]
        by_name = {sample.name: sample for sample in built}
        if len(by_name) != len(built):
            raise ValueError(f"sample names must differ, got {[sample.name for sample in built]}")
        return by_name


_inputs: dict[str, OpInputs] = {}


def sample_inputs(
    op: str, dtypes: Iterable[torch.dtype] = FLOAT_DTYPES
) -> Callable[[SampleBuilder], SampleBuilder]:
    """Register a function that takes a `Make` and yields the op's `Sample`s, the most typical first."""

    def register(builder: SampleBuilder) -> SampleBuilder:
        inputs = _inputs.setdefault(registry.get_op(op).name, OpInputs())
        inputs.samples.append(builder)
        inputs.dtypes = tuple(dtypes)
        return builder

    return register


def error_inputs(op: str) -> Callable[[ErrorBuilder], ErrorBuilder]:
    """Register a function that takes a `Make` and yields the op's `ErrorInput`s."""

    def register(builder: ErrorBuilder) -> ErrorBuilder:
        _inputs.setdefault(registry.get_op(op).name, OpInputs()).errors.append(builder)
        return builder

    return register


def inputs_of(op: str) -> OpInputs:
    module = f"mmops.testing.samples.{registry.get_op(op).family}"
    if importlib.util.find_spec(module):
        importlib.import_module(module)
    return _inputs.get(op, OpInputs())
