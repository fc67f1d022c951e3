"""The conformance suite on the Triton kernels of every op, in the emulator."""

import pytest
import torch

from mmops.testing.conformance import NotProvided, cases
from mmops.testing.sample import inputs_of
from tests.cuda.device import on_cuda, without_gpu
from tests.cuda.kernels import kernel_of, triton_ops
from tests.test_every_op import SEEDS, WITH_COORDINATES, check_spoiled

_SERVED = [
    pytest.param(name, dtype, id=f"{name}-{str(dtype).removeprefix('torch.')}")
    for name, op in triton_ops().items()
    for dtype in inputs_of(name).dtypes
    if dtype != torch.float64 or dtype in (kernel_of(op).dtypes or (dtype,))
]


@without_gpu  # There the suite itself runs them.
@pytest.mark.parametrize(("op", "dtype"), _SERVED)
@on_cuda
def test_conformance(device, op, dtype):
    passed = []
    for case in cases(["cuda"], [op]):
        if case.dtype == dtype:
            try:
                case.run()
            except NotProvided:
                continue
            except Exception as error:
                raise AssertionError(str(case)) from error
            passed.append(case.check.__name__)
    assert "values" in passed


@pytest.mark.parametrize("name", [each for each in WITH_COORDINATES if each in triton_ops()])
@on_cuda
def test_hostile_coordinates(device, name):
    assert sum(check_spoiled(name, "cuda", device, seed) for seed in range(SEEDS // 4)) > 0
