"""The conformance suite on the Triton kernels of every op, in the emulator."""

import contextlib
from unittest import mock

import pytest
import torch

from mmops.testing.checks import Subject
from mmops.testing.conformance import NotProvided, cases
from mmops.testing.sample import inputs_of
from tests.cuda.device import on_cuda, without_gpu
from tests.cuda.kernels import kernel_of, triton_ops
from tests.test_every_op import SEEDS, WITH_COORDINATES, check_spoiled

_HALVES = (torch.float16, torch.bfloat16)
_SERVED = [
    (name, dtype)
    for name, op in triton_ops().items()
    for dtype in inputs_of(name).dtypes
    if dtype != torch.float64 or dtype in (kernel_of(op).dtypes or (dtype,))
]


def _ran(case):
    try:
        case.run()
    except NotProvided:
        return False
    except Exception as error:
        raise AssertionError(str(case)) from error
    return True


def _every_second_sample(parity):
    """The first sample, which is the typical one, and the large ones stay."""
    all_samples = Subject.samples

    def samples(subject):
        numbered = enumerate(all_samples(subject).items())
        return {name: each for at, (name, each) in numbered if at % 2 == parity or at == 0 or each.large}

    return mock.patch.object(Subject, "samples", samples)


@without_gpu  # There the suite itself runs them.
@pytest.mark.parametrize(("op", "dtype"), _SERVED, ids=lambda each: str(each).removeprefix("torch."))
@on_cuda
def test_conformance(device, op, dtype):
    """The half types take the same paths, and compiling is most of the cost, so they share the samples."""
    shares = dtype in _HALVES and all((op, each) in _SERVED for each in _HALVES)
    with _every_second_sample(_HALVES.index(dtype)) if shares else contextlib.nullcontext():
        passed = [case.check.__name__ for case in cases(["cuda"], [op]) if case.dtype == dtype and _ran(case)]
    assert "values" in passed


@pytest.mark.parametrize("name", [each for each in WITH_COORDINATES if each in triton_ops()])
@on_cuda
def test_hostile_coordinates(device, name):
    assert sum(check_spoiled(name, "cuda", device, seed) for seed in range(SEEDS // 4)) > 0
