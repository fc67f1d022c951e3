from math import inf, nan

import pytest
import torch

from mmops.ops import chamfer_distance
from mmops.testing import assert_close


def along_x(*positions):
    return torch.tensor([[[x, 0.0] for x in positions]], requires_grad=True)


def test_it_is_the_least_of_all_pairs(host_backend):
    first, second = (torch.rand(3, size, 2, dtype=torch.float64, requires_grad=True) for size in (70, 301))
    squares = (first[:, :, None] - second[:, None]).square().sum(3)
    (dist1, idx1), (dist2, idx2) = squares.min(2), squares.min(1)
    results, upstream = chamfer_distance(first, second), [torch.randn_like(dist1), torch.randn_like(dist2)]
    assert_close(results, (dist1, dist2, idx1.int(), idx2.int()))
    assert_close(
        *(torch.autograd.grad(each, (first, second), upstream) for each in (results[:2], (dist1, dist2)))
    )


def test_a_set_of_odd_size_has_no_stale_point(host_backend):
    assert chamfer_distance(along_x(0), along_x(5, 6, 7))[0].item() == 25


def test_every_point_of_the_larger_set_gets_its_gradient(host_backend):
    first = along_x(1, 2, 3, 4)
    chamfer_distance(first, along_x(0, -9))[0].sum().backward()
    assert first.grad[0, :, 0].tolist() == [2, 4, 6, 8]


def test_a_nan_point_spoils_only_its_own_distance(host_backend):
    first, second = along_x(nan, 1), along_x(0, 3)
    dist1, dist2, idx1, idx2 = chamfer_distance(first, second)
    assert_close([dist1, dist2], [torch.tensor([[nan, 1]]), torch.tensor([[1.0, 4]])])
    assert (idx1.tolist(), idx2.tolist()) == ([[0, 0]], [[1, 1]])
    (dist1.sum() + dist2.sum()).backward()
    assert second.grad[0, :, 0].tolist() == [-4, 4]


def test_an_empty_set_is_infinitely_far():
    first = along_x(1, 2)
    dist1, dist2, idx1, _ = chamfer_distance(first, torch.empty(1, 0, 2))
    assert (dist1.tolist(), dist2.tolist(), idx1.tolist()) == ([[inf, inf]], [[]], [[0, 0]])
    assert not torch.autograd.grad(dist1.sum(), first)[0].any()


def test_halves_are_measured_in_float32():
    first, second = torch.rand(2, 2, 30, 2).half()
    expected = chamfer_distance(first.float(), second.float())[0].half()
    assert torch.equal(chamfer_distance(first, second)[0], expected)


def test_three_columns_are_refused():
    with pytest.raises(ValueError, match=r"xyz1 must have shape \(B, N, 2\), got \(1, 4, 3\)"):
        chamfer_distance(torch.rand(1, 4, 3), torch.rand(1, 4, 3))
