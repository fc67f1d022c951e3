"""Sampling and searching clouds. Every contender builds its tree inside the timed call."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmops import ops
from mmops.bench.workload import Call, Contest, Peer, Setup, workload
from mmops.bench.workloads._peers import compiled, on_reference
from mmops.bench.workloads._scenes import lidar, room
from mmops.ops.furthest_point_sample import furthest_point_sample_with_features
from mmops.testing import assert_close


def _rooms(count: int, setup: Setup) -> Tensor:
    """One cloud on the CPU, where it grows by rooms side by side, at the same density. A batch on a GPU."""
    cloud = torch.cat([room(count, seed) + torch.tensor([8.0 * seed, 0, 0]) for seed in range(setup.scale)])
    clouds = 1 if setup.device.type == "cpu" else setup.batch
    return torch.stack([cloud[torch.randperm(len(cloud))] for _ in range(clouds)]).to(setup.device)


def _spread(xyz: Tensor, count: int) -> Tensor:
    """Return centres as a network would choose them."""
    host = xyz.cpu()
    return host.take_along_dim(ops.furthest_point_sample(host, count).long()[..., None], 1).to(xyz.device)


def _on_host(setup: Setup, ours: Call, **peers: Peer) -> dict[str, Peer]:
    return peers if setup.device.type == "cpu" else on_reference(ours)


@workload("furthest_point_sample/room", cpu=2, cuda=1, max_growth=20)
def sample_a_room(setup: Setup) -> Contest:
    xyz, count = _rooms(40_000, setup), 2048 * setup.scale

    def quickfps() -> Call:
        import torch_quickfps

        return lambda: torch_quickfps.sample_idx(xyz, count, start_idx=0)

    ours = functools.partial(ops.furthest_point_sample, xyz, count)
    compare = functools.partial(assert_close, check_dtype=False)
    return Contest(ours, _on_host(setup, ours, quickfps=Peer(quickfps)), inputs=[xyz], compare=compare)


@workload("furthest_point_sample/rois", cpu=5, cuda=1, max_growth=12)
def sample_rois(setup: Setup) -> Contest:
    """PointRCNN's second stage: many small clouds."""
    xyz = torch.rand(128 * setup.scale, 512, 3, device=setup.device)
    ours = functools.partial(ops.furthest_point_sample, xyz, 128)
    return Contest(ours, on_reference(ours), inputs=[xyz])


@workload("furthest_point_sample_with_features/3dssd", cpu=5, cuda=1, max_growth=12)
def sample_by_features(setup: Setup) -> Contest:
    features = torch.randn(setup.batch * setup.scale, 67, 4096, device=setup.device)
    ours = functools.partial(furthest_point_sample_with_features, features, 512)
    return Contest(ours, on_reference(ours), inputs=[features])


@workload("furthest_point_sample_with_dist/3dssd", cpu=5, cuda=1)
def sample_by_distances(setup: Setup) -> Contest:
    xyz = torch.rand(setup.batch, 4096, 3, device=setup.device)
    distances = torch.cdist(xyz, xyz)
    ours = functools.partial(ops.furthest_point_sample_with_dist, distances, 512)
    return Contest(ours, on_reference(ours), inputs=[distances])


@workload("ball_query/room", cpu=6, cuda=1, max_growth=20)
def balls_in_a_room(setup: Setup) -> Contest:
    xyz, radius, k = _rooms(40_000, setup), 0.2, 64
    centres = _spread(xyz, 2048 * setup.scale)

    def scipy() -> Call:
        from scipy.spatial import cKDTree

        points, queries = xyz[0].numpy(), centres[0].numpy()
        quick = {"balanced_tree": False, "compact_nodes": False}
        return lambda: cKDTree(points, **quick).query_ball_point(
            queries, radius, workers=torch.get_num_threads()
        )

    def open3d() -> Call:
        from open3d import core

        points, queries = (core.Tensor.from_numpy(each[0].numpy()) for each in (xyz, centres))

        def call() -> tuple[np.ndarray, np.ndarray]:
            index = core.nns.NearestNeighborSearch(points)
            index.fixed_radius_index(radius)
            hits, _, bounds = index.fixed_radius_search(queries, radius, sort=False)
            return hits.numpy(), bounds.numpy()

        return call

    def compare(theirs: Any, found: Tensor) -> None:
        """A peer's time ends with its lists of hits, which are sorted and padded here."""
        if isinstance(theirs, tuple):
            theirs = np.split(theirs[0], theirs[1][1:-1])
        if not isinstance(theirs, Tensor):
            theirs = torch.tensor([[(sorted(hits) + [min(hits)] * k)[:k] for hits in theirs]])
        assert_close(theirs, found, check_dtype=False)

    ours = functools.partial(ops.ball_query, 0, radius, k, xyz, centres)
    peers = _on_host(setup, ours, scipy=Peer(scipy), open3d=Peer(open3d))
    return Contest(ours, peers, inputs=[xyz, centres], compare=compare)


def _trees(xyz: Tensor, centres: Tensor, k: int) -> dict[str, Peer]:
    """Each gives distances and indices, `(M, k)`."""

    def pykdtree() -> Call:
        from pykdtree.kdtree import KDTree

        points, queries = xyz[0].numpy(), centres[0].numpy()
        return lambda: KDTree(points).query(queries, k)

    def scipy() -> Call:
        from scipy.spatial import cKDTree

        points, queries = xyz[0].numpy(), centres[0].numpy()
        return lambda: cKDTree(points, balanced_tree=False).query(queries, k, workers=torch.get_num_threads())

    return {"pykdtree": Peer(pykdtree), "scipy": Peer(scipy)}


@workload("knn/room", cpu=2, cuda=1, max_growth=20)
def neighbours_in_a_room(setup: Setup) -> Contest:
    xyz = _rooms(4096, setup)
    centres = _spread(xyz, 1024 * setup.scale)

    def compare(theirs: Tensor | tuple[np.ndarray, np.ndarray], found: Tensor) -> None:
        """By distance, since a peer may round two nearly equal ones the other way."""
        if isinstance(theirs, Tensor):
            return assert_close(theirs, found)
        assert_close(torch.from_numpy(theirs[0]).float(), (xyz[0, found[0]] - centres).norm(dim=2).T)

    ours = functools.partial(ops.knn, 32, xyz, centres)
    return Contest(ours, _on_host(setup, ours, **_trees(xyz, centres, 32)), [xyz, centres], compare=compare)


@workload("knn/dgcnn", cpu=1, cuda=1, max_growth=12)
def neighbours_among_features(setup: Setup) -> Contest:
    features = torch.randn(setup.batch * setup.scale, 4096, 64, device=setup.device)

    def by_products() -> Tensor:
        return torch.cdist(features, features).topk(20, largest=False).indices.mT

    def lengths(found: Tensor) -> Tensor:
        return (features.take_along_dim(found[:, -1, :, None].long(), 1) - features).norm(dim=2)

    return Contest(
        functools.partial(ops.knn, 20, features),
        {"cdist and topk": Peer(lambda: by_products)},
        inputs=[features],
        compare=lambda theirs, ours: assert_close(lengths(theirs), lengths(ours)),
    )


@workload("three_nn/kitti", cpu=3, cuda=1, max_growth=20)
def three_nearest_in_a_scan(setup: Setup) -> Contest:
    scan = lidar("kitti").points[:16384, :3]
    scans = torch.cat([scan + torch.tensor([0, 120.0 * copy, 0]) for copy in range(setup.scale)])
    target = scans.repeat(1 if setup.device.type == "cpu" else setup.batch, 1, 1).to(setup.device)
    source = _spread(target, 4096 * setup.scale)

    def compare(theirs: Sequence[Tensor | np.ndarray], ours: Sequence[Tensor]) -> None:
        assert_close(torch.as_tensor(theirs[0]).float().view_as(ours[0]), ours[0])

    ours = functools.partial(ops.three_nn, target, source)
    return Contest(
        ours, _on_host(setup, ours, **_trees(source, target, 3)), [target, source], compare=compare
    )


def _nearest_both_ways(first: Tensor, second: Tensor) -> tuple[Tensor, ...]:
    (x1, y1), (x2, y2) = first[:, :, None].unbind(3), second[:, None].unbind(3)
    squares = (x1 - x2).square() + (y1 - y2).square()
    there, back = squares.min(2), squares.min(1)
    return there.values, back.values, there.indices.int(), back.indices.int()


@workload("chamfer_distance/contours", cpu=5, max_growth=12)
def contours(setup: Setup) -> Contest:
    """Oriented RepPoints compares thousands of outlines of 40 points."""
    first, second = torch.rand(2, 2000 * setup.scale, 40, 2)
    ours = functools.partial(ops.chamfer_distance, first, second)
    peers = {
        **on_reference(ours),
        "torch.compile": Peer(lambda: functools.partial(compiled(_nearest_both_ways), first, second)),
    }
    return Contest(ours, peers, inputs=[first, second], target_of="reference")
