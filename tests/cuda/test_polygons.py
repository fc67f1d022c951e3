"""The Triton kernels of the polygon ops, on the cases that are too many for samples."""

import pytest
import torch

from tests.cuda.device import on_cuda
from tests.ops import polygon_checks


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("check", polygon_checks.CHECKS)
@on_cuda
def test_on_the_device(device, check, dtype):
    check(device, dtype, 16)
