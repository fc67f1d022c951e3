"""What the samples leave out of the sampling ops' Triton kernels."""

import pytest
import torch

from mmops import ops
from mmops.testing import assert_close
from mmops.testing.checks import Subject
from mmops.testing.expectation import expected_outcome
from tests.cuda.device import deterministic, on_cuda
from tests.cuda.kernels import triton_ops
from tests.cuda.test_pooling import planar_maps


@on_cuda
def test_exact_sums_hold_every_point_on_one_pixel(device):
    maps = torch.zeros(1, 3, 4, 4, device=device, requires_grad=True)
    with deterministic():
        ops.rotated_feature_align(maps, torch.zeros(16, 5, device=device), 1.0, 5).sum().backward()
    assert maps.grad[0, 0].flatten().tolist() == [81] + [1] * 15


@pytest.mark.parametrize("name", ["rotated_feature_align", "border_align", "bezier_align", "prroi_pool"])
@on_cuda
def test_maps_that_are_transposed_first(device, name):
    """Large calls go this way, and the samples are read in place."""
    subject = Subject(triton_ops()[name], "cuda", device, torch.float32)
    with planar_maps(read_in_place=False):
        actual = subject.run(subject.samples()["many channels"])
    expected = expected_outcome(subject.op, torch.float32, "many channels")
    assert_close((actual.result, actual.gradients), (expected.result, expected.gradients), check_dtype=False)
