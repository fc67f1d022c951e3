"""Calling an op in every way that its samples allow, so that a backend compiles all its kernels for it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

import torch
from torch import Tensor

from mmops._core.errors import NoKernelError
from mmops._core.op import Op
from mmops._core.registry import get_op
from mmops._core.select import use_backend
from mmops.testing import calls
from mmops.testing.sample import Make, Sample, inputs_of


def dtypes_for(op: str, floats: Iterable[torch.dtype]) -> list[torch.dtype]:
    """Return those of `floats` that the op has samples for, and its other dtypes, such as an image's."""
    return [each for each in inputs_of(op).dtypes if each in floats or not each.is_floating_point]


def exercise(op: str, dtype: torch.dtype, backend: str) -> None:
    """Run each sample on the host, in both memory formats and index types, with and without gradients."""
    for sample in inputs_of(op).build_samples(Make("cpu", dtype)).values():
        if not sample.host_raises:
            with contextlib.suppress(NoKernelError):  # What the backend refuses needs no kernel of its own.
                _exercise_sample(get_op(op), sample, backend)


def _exercise_sample(op: Op, sample: Sample, backend: str) -> None:
    for restride in (Tensor.detach, calls.channels_last, _with_other_index_type):
        call = calls.restrided(sample, restride)
        with use_backend(backend):
            op.public(*call.args, **call.kwargs)
        calls.run(op, backend, sample, restride)


def _with_other_index_type(tensor: Tensor) -> Tensor:
    return tensor.to({torch.int32: torch.int64, torch.int64: torch.int32}.get(tensor.dtype, tensor.dtype))
