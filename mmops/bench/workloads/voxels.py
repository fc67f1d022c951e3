"""Voxelization and dynamic scatter. On an accelerator the peer is `reference`."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mmops.bench.workload import Call, Contest, Peer, Setup, training, workload
from mmops.bench.workloads._peers import on_reference, on_reference_and_compiled
from mmops.bench.workloads._scenes import lidar
from mmops.ops.scatter_points import dynamic_scatter
from mmops.ops.voxelize import dynamic_voxelization, voxelization

Grid = tuple[list[float], list[float]]

_SECOND: Grid = [0.05, 0.05, 0.1], [0, -40, -3, 70.4, 40, 1]
_CENTERPOINT: Grid = [0.075, 0.075, 0.2], [-54, -54, -5, 54, 54, 3]
_PILLARS: Grid = [0.2, 0.2, 8], [-51.2, -51.2, -5, 51.2, 51.2, 3]


def scan(kind: str, setup: Setup) -> Tensor:
    """Return a scan's points. A larger scale adds copies, each point moved by the sensor's noise."""
    points = lidar(kind).points
    copies = [points + 0.02 * torch.randn_like(points) for _ in range(setup.scale - 1)]
    return torch.cat([points, *copies]).to(setup.device)


def _hard(setup: Setup, kind: str, grid: Grid, max_points: int, max_voxels: int) -> Contest:
    points, max_voxels = scan(kind, setup), max_voxels * setup.scale
    ours = functools.partial(voxelization, points, *grid, max_points, max_voxels)

    def spconv() -> Call:
        """It keeps a dense grid and its buffers between calls."""
        from spconv.pytorch.utils import PointToVoxel

        return functools.partial(PointToVoxel(*grid, points.shape[1], max_voxels, max_points), points)

    return Contest(ours, {"spconv": Peer(spconv)} if points.is_cpu else on_reference(ours), inputs=[points])


@workload("voxelization/second", cpu=1.5, cuda=1, max_growth=12)
def second(setup: Setup) -> Contest:
    return _hard(setup, "kitti", _SECOND, 5, 16_000)


@workload("voxelization/centerpoint", cpu=3, cuda=1, max_growth=12)
def centerpoint(setup: Setup) -> Contest:
    return _hard(setup, "nus", _CENTERPOINT, 10, 120_000)


@workload("dynamic_voxelization", cpu=5, cuda=1, max_growth=12)
def dynamic(setup: Setup) -> Contest:
    points = scan("nus", setup)
    ours = functools.partial(dynamic_voxelization, points, *_PILLARS)
    peers = on_reference_and_compiled("dynamic_voxelization", ours)
    return Contest(ours, peers, inputs=[points], target_of="reference")


@workload("dynamic_scatter/train", cpu=3, cuda=1, max_growth=12)
def scatter_train(setup: Setup) -> Contest:
    """The maximum of 64 channels over pillars."""
    coors = dynamic_voxelization(scan("nus", setup), *_PILLARS)
    feats = torch.randn(len(coors), 64).to(setup.device).requires_grad_()
    upstream = torch.randn_like(dynamic_scatter(feats, coors)[0])

    def sorted_bags() -> Any:
        kept = (coors[:, 0] >= 0).nonzero()[:, 0]
        keys, order = (coors[kept, 1] * 512 + coors[kept, 2]).sort(stable=True)
        counts = keys.unique_consecutive(return_counts=True)[1]
        return F.embedding_bag(kept[order], feats, counts.cumsum(0) - counts, mode="max")

    return Contest(
        training(lambda: dynamic_scatter(feats, coors)[0], [feats], upstream),
        {"embedding_bag": Peer(lambda: training(sorted_bags, [feats], upstream))},
        inputs=[feats, coors, upstream],
    )
