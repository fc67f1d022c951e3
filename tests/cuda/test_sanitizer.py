"""The interpreter's added checks notice the faults that they are for."""

import pytest
import torch

from tests.cuda.interpreter import on_cuda

triton = pytest.importorskip("triton", reason="triton is not installed")
tl = triton.language

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs the kernels instead")


@triton.jit
def copy(source, target, step, valid):
    lane = tl.arange(0, 4)
    at = tl.program_id(0) * step + lane
    tl.store(target + at, tl.load(source + at, lane < valid))


@on_cuda
def test_faults_are_found(device):
    source, target = torch.ones(8), torch.zeros(8)
    copy[(2,)](source, target, 4, 3)
    assert target.isnan().tolist() == [False, False, False, True] * 2
    with pytest.raises(triton.TritonError, match="a load reaches outside"):
        copy[(2,)](source[:7], target, 4, 4)
    with pytest.raises(triton.TritonError, match="a store reaches outside"):
        copy[(2,)](source, target[:7], 4, 4)
    with pytest.raises(triton.TritonError, match="race on target"):
        copy[(2,)](source, target, 3, 4)
