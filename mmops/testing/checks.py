"""The generic checks that every op must pass on every backend."""

from __future__ import annotations

import contextlib
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mmops._core.errors import FallbackWarning
from mmops._core.op import Op
from mmops._core.registry import REFERENCE, get_backend
from mmops._core.select import choose, use_backend
from mmops._core.torch_op import TensorOp
from mmops.testing import calls
from mmops.testing.closeness import assert_close
from mmops.testing.expectation import expected_outcome
from mmops.testing.layout_check import layouts
from mmops.testing.process_checks import aliasing, compiled, replay, storage
from mmops.testing.sample import Make, Sample, inputs_of


class NotProvided(Exception):
    """The backend has no kernel for a check, or its hardware is absent. The message says which."""


@dataclass(frozen=True)
class Subject:
    """What a check runs: an op on a backend, for one device and dtype."""

    op: Op
    backend: str
    device: torch.device
    dtype: torch.dtype

    @property
    def has_reference(self) -> bool:
        """Tell whether `reference` defines the op. One from another package may have only known results."""
        return get_backend(REFERENCE).find_kernel(self.op) is not None

    def samples(self) -> dict[str, Sample]:
        return inputs_of(self.op.name).build_samples(Make(self.device, self.dtype))

    def run(self, sample: Sample, *restride: calls.Restride) -> calls.Outcome:
        return calls.run(self.op, self.backend, sample, *restride)

    def for_samples(
        self,
        check: Callable[[Sample], None],
        limit: int | None = None,
        wanted: Callable[[Sample], bool] = lambda sample: not sample.host_raises and not sample.large,
    ) -> None:
        """Check the wanted samples until `limit` of them have reached the kernel, naming one that fails."""
        served, refusal = 0, ""
        for sample in filter(wanted, self.samples().values()):
            reaches_kernel, reason = self._route(sample)
            refusal = refusal or reason
            if reason:
                continue
            try:
                check(sample)
            except Exception as error:
                kind = "" if isinstance(error, AssertionError) else f"{type(error).__name__}: "
                raise AssertionError(f"sample {sample.name!r}: {kind}{error}") from error
            served += reaches_kernel
            if served == limit:
                break
        if not served:
            raise NotProvided(f"{self.backend}: {refusal or 'no sample for this check reaches a kernel'}")

    def _route(self, sample: Sample) -> tuple[bool, str]:
        """Return whether a sample reaches the backend's kernel, and its reason if it refuses."""
        try:
            args = self.op.normalise(*sample.args, **sample.kwargs)
        except ValueError:  # Answered without a kernel; or wrong, which the check then reports.
            return False, ""
        if self.op.is_trivial(args) or (sample.host_raises and self.device.type == "cpu"):
            return False, ""
        route, refusals = choose(self.op, args, self.backend)
        return route is not None, "" if route else refusals[self.backend]


def _assert_same(actual: calls.Outcome, expected: calls.Outcome, **options: Any) -> None:
    assert_close(actual.result, expected.result, msg=lambda text: f"result: {text}", **options)
    assert_close(actual.gradients, expected.gradients, msg=lambda text: f"gradient: {text}", **options)


@contextlib.contextmanager
def _raises(error_type: type[Exception], pattern: str) -> Iterator[None]:
    try:
        yield
    except error_type as error:
        if not re.search(pattern, str(error)):
            raise AssertionError(f"expected a message with {pattern!r}, got {str(error)!r}") from error
    else:
        raise AssertionError(f"expected {error_type.__name__} with {pattern!r}, but nothing was raised")


def values(subject: Subject) -> None:
    """Results and gradients are those of `reference` on float64 features, and no input changes."""

    def check(sample: Sample) -> None:
        if sample.host_raises and subject.device.type == "cpu":
            with _raises(ValueError, sample.host_raises):
                subject.run(sample)
            return
        inputs = calls.tensors_in((sample.args, sample.kwargs))
        before = [tensor.clone() for tensor in inputs]
        outcome = subject.run(sample)
        assert_close(inputs, before, rtol=0, atol=0, msg=lambda text: f"an input changed: {text}")
        if sample.expected is not None:
            assert_close(outcome.result, sample.expected, check_dtype=False)
        elif not subject.has_reference:
            raise AssertionError("it needs `expected`, since the op has no `reference` kernel")
        if subject.has_reference and not sample.host_raises:
            expected = expected_outcome(subject.op, subject.dtype, sample.same_as or sample.name)
            _assert_same(outcome, expected, check_dtype=False)

    takes_large = subject.dtype in (inputs_of(subject.op.name).dtypes[0], torch.float16)
    subject.for_samples(check, wanted=lambda sample: takes_large or not sample.large)


def strides(subject: Subject) -> None:
    """Inputs and upstream gradients with any strides give what contiguous copies give."""

    def check(sample: Sample) -> None:
        plain = subject.run(sample)
        for restride in (calls.channels_last, calls.reversed_strides, calls.with_gaps):
            _assert_same(subject.run(sample, restride), plain)
        copied = subject.run(sample, lambda tensor: calls.expanded(tensor).contiguous())
        _assert_same(subject.run(sample, calls.expanded), copied)

    subject.for_samples(check, limit=2 if subject.dtype == torch.float32 else 1)


def gradcheck(subject: Subject) -> None:
    """Gradients agree with finite differences."""

    def check(sample: Sample) -> None:
        candidates = calls.differentiable_inputs(subject.op, sample).values()
        inputs = {
            id(each): each.requires_grad_()
            for each in candidates
            if each.dtype == torch.float64 and each.numel()
        }

        def function(*tensors: Tensor) -> tuple[Tensor, ...]:
            given = dict(zip(inputs, tensors, strict=True))
            call = calls.restrided(sample, lambda tensor: given.get(id(tensor), tensor))
            with use_backend(subject.backend):
                return tuple(calls.tensors_in(subject.op.public(*call.args, **call.kwargs)))

        if inputs:
            leaves = tuple(inputs.values())
            torch.autograd.gradcheck(
                function, leaves, fast_mode=True, nondet_tol=1e-9, check_undefined_grad=False
            )

    def wanted(sample: Sample) -> bool:
        return sample.smooth and not (sample.host_raises or sample.same_as or sample.large)

    # The other backends' gradients are compared with the reference's on every sample.
    defines_op = (subject.backend, subject.device.type) == (REFERENCE, "cpu") or not subject.has_reference
    subject.for_samples(check, limit=None if defines_op else 1, wanted=wanted)


def determinism(subject: Subject) -> None:
    """Under `torch.use_deterministic_algorithms`, two runs are right and agree in every bit."""

    def check(sample: Sample) -> None:
        first = subject.run(sample)
        _assert_same(subject.run(sample), first, rtol=0, atol=0)
        if subject.has_reference:
            _assert_same(first, expected_outcome(subject.op, subject.dtype, sample.name), check_dtype=False)

    was_on = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        with warnings.catch_warnings():  # A backend may leave the deterministic backward to `reference`.
            warnings.simplefilter("ignore", FallbackWarning)
            subject.for_samples(check, limit=2)
    finally:
        torch.use_deterministic_algorithms(was_on)


def autocast(subject: Subject) -> None:
    """Autocast changes features as the op defines, and nothing inside its kernels."""
    op = subject.op
    assert isinstance(op, TensorOp)
    half = torch.bfloat16 if subject.device.type == "cpu" else torch.float16
    dtype = {"keep": subject.dtype, "lower": half, "float32": torch.float32}[op.autocast]

    def check(sample: Sample) -> None:
        args = op.normalise(*sample.args, **sample.kwargs)
        features = {
            at for at, spec in enumerate(op.tensors) if spec.role == "feature" and args[at] is not None
        }
        with use_backend(subject.backend):
            expected = op(*(each.to(dtype) if at in features else each for at, each in enumerate(args)))
            with torch.autocast(subject.device.type, half):
                assert_close(op(*args), expected)

    subject.for_samples(check, limit=1)


def opcheck(subject: Subject) -> None:
    """The schema, autograd registration and fake kernel pass `torch.library.opcheck`."""
    op = subject.op
    assert isinstance(op, TensorOp)

    def check(sample: Sample) -> None:
        for restride in (torch.clone, calls.channels_last):
            call = calls.restrided(sample, restride)
            for tensor in calls.differentiable_inputs(op, call).values():
                tensor.requires_grad_()
            args = (*op.normalise(*call.args, **call.kwargs), subject.backend)
            # Tracing is slow and the same for every backend, so only the reference is traced.
            traced = subject.backend == REFERENCE and subject.device.type == "cpu" and restride is torch.clone
            tests = ["test_schema", "test_faketensor"]
            tests += ["test_autograd_registration", "test_aot_dispatch_dynamic"] * traced
            torch.library.opcheck(op.overload, args, test_utils=tests)

    subject.for_samples(check, limit=1)


def errors(subject: Subject) -> None:
    """Each error input raises its error."""
    make = Make(subject.device, subject.dtype)
    for error in (each for builder in inputs_of(subject.op.name).errors for each in builder(make)):
        try:
            with _raises(error.error, error.match), use_backend(subject.backend):
                subject.op.public(*error.args, **error.kwargs)
        except Exception as failure:
            raise AssertionError(f"error input {error.name!r}: {failure}") from failure


def checks_for(op: Op, dtype: torch.dtype) -> list[Callable[[Subject], None]]:
    """Return the checks that apply. Those that no dtype bears on run for the op's first alone."""
    is_first = dtype == inputs_of(op.name).dtypes[0]
    has_gradient = dtype.is_floating_point and (not op.tensors or any(spec.grad for spec in op.tensors))
    applies = {
        values: True,
        strides: True,
        gradcheck: has_gradient and dtype == torch.float64,
        determinism: is_first,
        autocast: isinstance(op, TensorOp) and dtype in (torch.float32, torch.float16),
        opcheck: isinstance(op, TensorOp) and is_first,
        layouts: bool(op.tensors) and is_first,
        aliasing: isinstance(op, TensorOp) and is_first,
        storage: is_first,
        compiled: isinstance(op, TensorOp) and is_first,
        replay: isinstance(op, TensorOp) and op.check is not None and is_first,
        errors: is_first,
    }
    return [check for check, applied in applies.items() if applied]
