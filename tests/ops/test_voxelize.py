import math

import numpy as np
import pytest
import torch

from mmops.ops import Voxelization, voxelization
from mmops.testing import assert_close

pytestmark = pytest.mark.usefixtures("host_backend")

SECOND = [0.05, 0.05, 0.1], [0, -40, -3, 70.4, 40, 1]


def cells_by_numpy(points, size, bounds):
    size, low, high = np.float32(size), np.float32(bounds[:3]), np.float32(bounds[3:])
    grid, cells = np.floor((high - low) / size + 0.5), np.floor((points[:, :3].numpy() - low) / size)
    return [(*map(int, cell[::-1]),) if ((cell >= 0) & (cell < grid)).all() else None for cell in cells]


def voxels_by_loop(points, size, bounds, max_points, max_voxels):
    members = {}
    for at, cell in enumerate(cells_by_numpy(points, size, bounds)):
        if cell is not None and (cell in members or len(members) < max_voxels):
            members.setdefault(cell, []).append(at)
    voxels = points.new_zeros(len(members), max_points, points.shape[1])
    for voxel, rows in zip(voxels, members.values(), strict=True):
        voxel[: len(rows)] = points[rows[:max_points]]
    counts = [min(len(rows), max_points) for rows in members.values()]
    return voxels, torch.tensor(list(members), dtype=torch.int32).view(-1, 3), torch.tensor(counts).int()


@pytest.mark.parametrize("seed", range(12))
def test_random_grids_against_a_loop(seed):
    random = np.random.default_rng(seed)
    low, size = random.uniform(-5, 0, 3).round(1), random.choice([0.05, 0.1, 0.16, 0.7, 1.5], 3).tolist()
    bounds = [*low.tolist(), *(low + random.uniform(1, 6, 3)).tolist()]
    # Tenths lie on the cells' edges, where the order and the precision of the arithmetic decide.
    points = torch.tensor(random.uniform(-5, 3, (600, random.integers(3, 7))).round(1), dtype=torch.float32)
    points = points[random.integers(600, size=900)]
    points[::97, seed % 3] = math.nan
    limits = random.integers(1, 5), random.choice([1, 10, 20000])
    expected = voxels_by_loop(points, size, bounds, *limits)
    assert_close(voxelization(points, size, bounds, *limits), expected, rtol=0, atol=0)
    assert_close(voxelization(points.double(), size, bounds, *limits)[1:], expected[1:])
    cells = [list(cell or (-1, -1, -1)) for cell in cells_by_numpy(points, size, bounds)]
    assert voxelization(points, size, bounds, -1).tolist() == cells
    assert voxelization(points, size, bounds, max_voxels=-1).tolist() == cells


@pytest.mark.parametrize("spread", [[0, 0, 0], [60, 0, 0], [60, 30, 0.5]], ids=["equal", "line", "wide"])
def test_a_cloud_large_enough_for_threads(spread):
    points = torch.rand(30_000, 3) * torch.tensor(spread) + torch.tensor([1, -20, -1])
    points[5] = 1e30
    assert_close(
        voxelization(points, *SECOND, 3, 900), voxels_by_loop(points, *SECOND, 3, 900), rtol=0, atol=0
    )


def test_sliced_columns_and_options_of_any_kind():
    points = torch.rand(50, 6) * 3
    expected = voxelization(points[:, :3].contiguous(), [0.5, 0.5, 0.5], [0, 0, 0, 3, 3, 3])
    assert expected[0].shape[1:] == (35, 3)
    for size in (0.5, (0.5, 0.5, 0.5), np.full(3, 0.5), torch.full((3,), 0.5)):
        assert_close(voxelization(points[:, :3], size, np.array([0, 0, 0, 3, 3, 3])), expected)


def test_a_point_outside_in_x_alone_is_all_minus_ones():
    cells = voxelization(torch.tensor([[9.0, 0.5, 0.5]]), [1, 1, 1], [0, 0, 0, 2, 2, 2], -1)
    assert cells.tolist() == [[-1, -1, -1]]


def test_an_extent_of_two_and_a_half_cells_has_three():
    layer = Voxelization([1, 1, 1], [0, 0, 0, 2.5, 4, 1], -1)
    assert layer.grid_size.tolist() == [3, 4, 1]
    assert layer(torch.tensor([[2.9, 0, 0]])).tolist() == [[0, 0, 2]]


def test_the_grids_of_published_models():
    assert Voxelization(*SECOND, 5).grid_size.tolist() == [1408, 1600, 40]
    assert Voxelization([0.16, 0.16, 4], [0, -39.68, -3, 69.12, 39.68, 1], 32).pcd_shape == [1, 496, 432]


@pytest.mark.parametrize("kind", [tuple, list])
def test_the_module_has_a_limit_for_training_and_one_for_evaluation(kind):
    layer, points = Voxelization([1, 1, 1], [0, 0, 0, 9, 9, 9], 4, kind([3, 5])), torch.rand(99, 4) * 9
    assert (len(layer(points)[0]), len(layer.eval()(points)[0])) == (3, 5)


def test_memory_follows_the_points_and_not_the_grid_or_the_limit():
    points = torch.rand(1000, 3) * 1000
    _, coors, counts = voxelization(points, [1e-3] * 3, [0, 0, 0, 1000, 1000, 1000], 1, 10**12)
    assert counts.tolist() == [1] * 1000
    assert_close(coors.flip(1) * 1e-3, points, rtol=0, atol=2e-3)
