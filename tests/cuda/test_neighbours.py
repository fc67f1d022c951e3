"""The Triton searches on clouds that are hard, and across the tiles that the samples stay within."""

import pytest
import torch

import mmops
from mmops import ops
from mmops.testing import assert_close
from tests.cuda.device import deterministic, on_cuda
from tests.ops.plain_points import CLOUDS


def assert_as_reference(device, op, *args):
    with mmops.use_backend("reference"):
        expected = op(*args)
    with mmops.use_backend("cuda"):
        assert_close(op(*(each.to(device) if torch.is_tensor(each) else each for each in args)), expected)


@pytest.mark.parametrize("kind", [kind for kind in CLOUDS if kind != "double"])
@on_cuda
def test_searches_give_the_indices_of_brute_force(device, kind):
    xyz = torch.stack([CLOUDS[kind](270) for _ in range(2)])
    centres = xyz[:, 1:250:50]
    assert_as_reference(device, ops.knn, 20, xyz, centres)
    assert_as_reference(device, ops.three_nn, centres, xyz)
    assert_as_reference(device, ops.ball_query, 0.125, 0.25, 9, xyz, centres)
    assert_as_reference(device, ops.furthest_point_sample, xyz, 12)


@on_cuda
def test_a_tile_of_centres_may_span_several_stacked_clouds(device):
    counts = torch.tensor([200, 0, 3, 150, 40]), torch.tensor([1, 1, 1, 0, 6])
    assert_as_reference(device, ops.ball_query, 0, 0.3, 5, torch.rand(393, 3), torch.rand(9, 3), *counts)


@on_cuda
def test_exact_sums_hold_when_every_index_is_the_same(device):
    features = torch.zeros(1, 2, 3, device=device, requires_grad=True)
    indices, weight = torch.ones(1, 600, 3, dtype=torch.int32), torch.full((1, 600, 3), 1e3)
    with mmops.use_backend("cuda"), deterministic():
        output = ops.three_interpolate(features, indices.to(device), weight.to(device))
        (gradient,) = torch.autograd.grad(output, features, torch.full_like(output, 4))
    assert gradient.tolist() == [[[0, 7.2e6, 0]] * 2]
