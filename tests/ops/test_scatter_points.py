import random

import pytest
import torch

from mmops.ops import DynamicScatter, dynamic_scatter, voxelization
from mmops.ops.scatter_points import dynamic_scatter_with_map
from mmops.testing import assert_close

pytestmark = pytest.mark.usefixtures("host_backend")

GRID = [0.16, 0.16, 4], [0, -39.68, -3, 69.12, 39.68, 1]
REDUCE = {
    "max": lambda rows: rows.max(0).values,
    "mean": lambda rows: rows.mean(0),
    "sum": lambda rows: rows.sum(0),
}


def by_loop(feats, coors, reduce_type):
    members = {}
    for at, cell in enumerate(map(tuple, coors.tolist())):
        if min(cell) >= 0:
            members.setdefault(cell, []).append(at)
    cells = sorted(members)
    return torch.stack([REDUCE[reduce_type](feats[members[cell]]) for cell in cells]), coors.new_tensor(cells)


@pytest.mark.parametrize("reduce_type", REDUCE)
@pytest.mark.parametrize("seed", range(6))
def test_values_and_gradients_against_a_loop(seed, reduce_type):
    draw = random.Random(seed)
    count, channels = draw.choice([(40, 1), (200, 9), (300, 67)])
    feats = torch.randint(-4, 0, (count, channels)).float().requires_grad_()  # Negative, and with ties.
    dtype, step = draw.choice(
        [(torch.int32, 1), (torch.int32, 2**28), (torch.int64, 2**60), (torch.int16, 9)]
    )
    coors = (torch.randint(-1, 4, (count, draw.randint(1, 4))) * step).to(dtype)
    actual, expected = dynamic_scatter(feats, coors, reduce_type), by_loop(feats, coors, reduce_type)
    assert_close(actual, expected)
    upstream = torch.randn_like(expected[0])
    assert_close(*(torch.autograd.grad(each[0], feats, upstream) for each in (actual, expected)))


@pytest.mark.parametrize("reduce_type", REDUCE)
def test_threads_change_no_bit(reduce_type):
    feats, coors = torch.randn(9000, 16, requires_grad=True), torch.randint(-1, 20, (9000, 2))
    threads, outcomes = torch.get_num_threads(), []
    for count in (1, 2):
        torch.set_num_threads(count)
        try:
            reduced, _ = dynamic_scatter(feats, coors, reduce_type)
            outcomes.append((reduced, *torch.autograd.grad(reduced, feats, reduced.detach())))
        finally:
            torch.set_num_threads(threads)
    assert_close(*outcomes, rtol=0, atol=0)
    assert_close(reduced, by_loop(feats.detach(), coors, reduce_type)[0])


def test_the_map_leads_from_each_point_to_its_voxel():
    coors = torch.tensor([[2, 0], [0, 1], [0, -1], [2, 0]])
    voxels = dynamic_scatter_with_map(torch.ones(4, 1), coors)
    assert (voxels.voxel_of_point.tolist(), voxels.counts.tolist()) == ([1, 0, -1, 1], [1, 2])


def test_two_points_in_one_voxel_give_one_row():
    points = torch.tensor([[68.9309, 31.5947, 0.86], [69.0586, 31.459, 0.8594]])
    coors = torch.tensor([[0, 0, 332, 449]] * 2, dtype=torch.int32)
    assert_close(DynamicScatter(*GRID, True)(points, coors), (points.mean(0, keepdim=True), coors[:1]))


def test_batches_may_come_in_any_order_or_not_at_all():
    layer, feats = DynamicScatter(*GRID, False), torch.tensor([[1.0], [2]])
    coors = torch.tensor([[1, 0, 0, 0], [0, 0, 0, 0]])
    assert_close(layer(feats, coors), (feats.flip(0), coors.flip(0)))
    assert_close(layer(feats[:0], coors[:0]), (feats[:0], coors[:0]))


@pytest.mark.parametrize("average", [False, True])
def test_a_cloud_wholly_outside_the_range_gives_nothing_and_zero_gradients(average):
    points = (torch.rand(20, 4) - 100).requires_grad_()
    assert [len(each) for each in voxelization(points, *GRID)] == [0, 0, 0]
    reduced, coors = DynamicScatter(*GRID, average)(points, voxelization(points, *GRID, -1))
    assert (reduced.shape, coors.shape) == ((0, 4), (0, 3))
    assert torch.autograd.grad(reduced.sum(), points)[0].tolist() == [[0] * 4] * 20


def test_sliced_columns():
    feats, coors = torch.randn(30, 5), torch.randint(2, (30, 4))
    expected = dynamic_scatter(feats[:, :2].contiguous(), coors[:, 1:].contiguous())
    assert_close(dynamic_scatter(feats[:, :2], coors[:, 1:]), expected)


def test_backward_needs_neither_the_features_nor_the_result():
    leaf = torch.tensor([[1.0], [2]], requires_grad=True)
    feats = leaf.clone()
    reduced, _ = dynamic_scatter(feats, torch.zeros(2, 3, dtype=torch.int32))
    feats.neg_()
    assert torch.autograd.grad(reduced.mul_(3).sum(), leaf)[0].tolist() == [[0], [3]]
