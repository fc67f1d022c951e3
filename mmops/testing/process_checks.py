"""The conformance checks of how a kernel lives beside the rest of torch: memory, compilers and graphs."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from mmops._core.op import Args
from mmops._core.registry import REFERENCE
from mmops._core.select import choose
from mmops._core.torch_op import TensorOp
from mmops.testing import calls
from mmops.testing.closeness import assert_close
from mmops.testing.sample import Sample

if TYPE_CHECKING:
    from mmops.testing.checks import Subject


def aliasing(subject: Subject) -> None:
    """Results and gradients share no memory with the inputs, or with those of another call."""

    def check(sample: Sample) -> None:
        first = subject.run(sample)
        watched = calls.tensors_in((first.result, first.gradients, sample.args, sample.kwargs))
        before = [each.detach().clone() for each in watched]
        second = subject.run(sample)
        for each in calls.tensors_in((second.result, second.gradients)):
            each.detach().fill_(113)
        message = "writing to a result changed an input or an earlier result: {}".format
        assert_close(watched, before, rtol=0, atol=0, msg=message)

    subject.for_samples(check, limit=2)


def storage(subject: Subject) -> None:
    """Inputs, results and gradients can still be resized, as FSDP needs. `Tensor.numpy()` ends that."""

    def check(sample: Sample) -> None:
        own = calls.restrided(sample, torch.clone)
        outcome = subject.run(own)
        can_resize = torch.empty(1, device=subject.device).untyped_storage().resizable()
        parts = {
            "an input": (own.args, own.kwargs),
            "a result": outcome.result,
            "a gradient": outcome.gradients,
        }
        for what, tensors in parts.items():
            if can_resize and not all(it.untyped_storage().resizable() for it in calls.tensors_in(tensors)):
                raise AssertionError(f"the storage of {what} can't be resized")

    subject.for_samples(check, limit=2)


def compiled(subject: Subject) -> None:
    """Under `torch.compile` with its graph breaks allowed, results and gradients are eager's."""

    def check(sample: Sample) -> None:
        torch.compiler.reset()
        # Only the front end meets the kernel's Python. The back ends treat the op as `opcheck` does.
        function = torch.compile(subject.op.public, backend="eager")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            actual = calls.run(subject.op, subject.backend, sample, function=function)
        expected = subject.run(sample)
        assert_close((actual.result, actual.gradients), (expected.result, expected.gradients))

    subject.for_samples(check, limit=1)


def replay(subject: Subject) -> None:
    """Given other shapes, as a traced or exported graph passes them on, the op refuses them or is right."""
    op = subject.op
    assert isinstance(op, TensorOp)

    def check(sample: Sample) -> None:
        for change, args in _reshaped(op, op.normalise(*sample.args, **sample.kwargs)):
            try:
                on_host = [each.cpu() if isinstance(each, Tensor) else each for each in args]
                expected = op.overload(*on_host, REFERENCE if subject.has_reference else subject.backend)
            except (ValueError, TypeError):
                continue
            except Exception as error:
                raise AssertionError(f"{change} passed the op's check, and then raised: {error}") from error
            if choose(op, args, subject.backend)[0] is not None:
                assert_close(op.overload(*args, subject.backend), expected, msg=f"{change}: {{}}".format)

    subject.for_samples(check, limit=1)


def _reshaped(op: TensorOp, args: Args) -> Iterator[tuple[str, Args]]:
    for at, spec in enumerate(op.tensors):
        tensor = args[at]
        if tensor is not None:
            changes = {"another axis": tensor.unsqueeze(-1)}
            for axis, size in enumerate(tensor.shape):
                changes[f"a longer axis {axis}"] = torch.cat(
                    [tensor, tensor.narrow(axis, 0, min(size, 1))], axis
                )
            for change, changed in changes.items():
                yield f"{spec.name} with {change}", (*args[:at], changed, *args[at + 1 :])
