"""Random calls of the point-cloud kernels, with ties and hostile values, against the reference."""

from unittest import mock

import torch
from hypothesis import example
from hypothesis import strategies as st

from mmops import ops
from mmops.backends.cpu._simd import streaming
from mmops.ops.furthest_point_sample import furthest_point_sample_with_features
from mmops.ops.roiaware_pool3d import roiaware_pool3d
from mmops.ops.roipoint_pool3d import roipoint_pool3d
from mmops.ops.voxelize import dynamic_voxelization
from tests.cpu.random_calls import CHANNELS, DTYPES, assert_as_reference, for_all, spoil
from tests.ops.plain_points import CLOUDS

KINDS = st.sampled_from(list(CLOUDS))
BATCHES = st.integers(1, 3)
# Around a vector, a node of the tree, and a block of the boxes' index.
POINTS = st.integers(1, 40) | st.sampled_from([255, 257, 700, 1500, 4097])
CENTRES = st.integers(1, 20) | st.sampled_from([70, 130])
NEIGHBOURS = st.integers(1, 9) | st.sampled_from([16, 17, 35])
SPOILT = st.sampled_from([0, 0, 5])


def clouds(kind, batch, points, spoilt=0):
    return spoil(torch.stack([CLOUDS[kind](points) for _ in range(batch)]), spoilt)


def lattice(*shape, dtype=torch.float32):
    """Eighths from -2 to 2, which often tie or lie on an edge."""
    return torch.randint(-16, 17, shape).to(dtype) / 8


@for_all(kind=KINDS, batch=BATCHES, points=POINTS, centres=CENTRES, k=st.integers(1, 50), spoilt=SPOILT)
def test_nearest_neighbours(seed, kind, batch, points, centres, k, spoilt):
    torch.manual_seed(seed)
    xyz, origins = clouds(kind, batch, points, spoilt), clouds(kind, batch, centres, spoilt)
    assert_as_reference(lambda: ops.knn(k, xyz, origins))
    assert_as_reference(lambda: ops.three_nn(xyz, origins))


@for_all(
    kind=KINDS,
    counts=st.lists(st.tuples(st.just(0) | POINTS, st.just(0) | CENTRES), min_size=1, max_size=3),
    radii=st.sampled_from([(0, 0.05), (0.125, 0.25), (0.5, 0.501), (0, 3)]),
    k=st.integers(1, 70),
    spoilt=SPOILT,
)
def test_ball_query_in_stacked_clouds(seed, kind, counts, radii, k, spoilt):
    torch.manual_seed(seed)
    sizes = torch.tensor(counts).unbind(1)
    xyz, origins = (clouds(kind, 1, int(each.sum()) + 1, spoilt)[0, 1:] for each in sizes)
    assert_as_reference(lambda: ops.ball_query(*radii, k, xyz, origins, *sizes))


@for_all(20, kind=KINDS, batch=BATCHES, points=POINTS, count=st.integers(1, 90), spoilt=SPOILT)
def test_furthest_sampling(seed, kind, batch, points, count, spoilt):
    torch.manual_seed(seed)
    xyz, features = clouds(kind, batch, points, spoilt), spoil(lattice(batch, 5, points), spoilt)
    assert_as_reference(lambda: ops.furthest_point_sample(xyz, count))
    assert_as_reference(lambda: furthest_point_sample_with_features(features, count))


@for_all(
    batch=BATCHES,
    channels=CHANNELS,
    points=POINTS,
    centres=CENTRES,
    k=NEIGHBOURS,
    dtype=DTYPES,
    streams_from=st.sampled_from([0, 1 << 40]),
)
@example(seed=0, batch=2, channels=33, points=40, centres=130, k=16, dtype=torch.float32, streams_from=0)
def test_moving_features(seed, batch, channels, points, centres, k, dtype, streams_from):
    torch.manual_seed(seed)
    features = torch.randn(batch, channels, points, dtype=dtype)
    indices, three = (torch.randint(points, (batch, centres, each)) for each in (k, 3))
    weight, stack = torch.rand(three.shape, dtype=dtype), features.mT.flatten(0, 1).clone()
    counts = torch.full((batch,), points), torch.full((batch,), centres)
    with mock.patch.object(streaming, "_LEAST_BYTES", streams_from):
        assert_as_reference(lambda: ops.gather_points(features, indices[..., 0]), features)
        assert_as_reference(lambda: ops.grouping_operation(features, indices), features)
        assert_as_reference(lambda: ops.grouping_operation(stack, indices.flatten(0, 1), *counts), stack)
        assert_as_reference(lambda: ops.three_interpolate(features, three, weight), features)


@for_all(20, batch=BATCHES, channels=CHANNELS, centres=CENTRES, k=st.integers(1, 9), bank=st.integers(1, 5))
@example(seed=0, batch=1, channels=70, centres=130, k=9, bank=5)  # Two threads share its bank.
def test_assign_score_withk(seed, batch, channels, centres, k, bank):
    torch.manual_seed(seed)
    leaves = torch.rand(batch, centres, k, bank), *torch.randn(2, batch, 11, bank, channels)
    indices = torch.randint(11, (batch, centres, k))
    assert_as_reference(lambda: ops.assign_score_withk(*leaves, indices), *leaves)


@for_all(
    points=POINTS | st.just(30_000),
    columns=st.integers(3, 12) | st.just(35),
    size=st.tuples(*[st.sampled_from([1e-5, 0.125, 0.3, 3])] * 3),
    limits=st.tuples(st.integers(1, 6), st.integers(1, 40) | st.just(10**6)),
    dtype=DTYPES,
    spoilt=SPOILT,
)
@example(
    seed=0, points=30_000, columns=4, size=(0.125,) * 3, limits=(6, 10**6), dtype=torch.float32, spoilt=0
)
@example(seed=0, points=700, columns=35, size=(0.3,) * 3, limits=(2, 200), dtype=torch.float64, spoilt=0)
def test_voxelization(seed, points, columns, size, limits, dtype, spoilt):
    torch.manual_seed(seed)
    cloud, bounds = spoil(lattice(points, columns, dtype=dtype), spoilt), [-1.5, -2, -1, 1.5, 2, 1]
    assert_as_reference(lambda: ops.voxelization(cloud, size, bounds, *limits))
    assert_as_reference(lambda: dynamic_voxelization(cloud, size, bounds))


@for_all(
    points=POINTS,
    channels=CHANNELS,
    columns=st.integers(3, 4),
    side=st.sampled_from([1, 3, 12, 2**30]),
    reduction=st.sampled_from(["max", "mean", "sum"]),
    dtype=DTYPES,
)
def test_dynamic_scatter(seed, points, channels, columns, side, reduction, dtype):
    torch.manual_seed(seed)
    feats, coors = lattice(points, channels, dtype=dtype), torch.randint(-1, side, (points, columns)).int()
    assert_as_reference(lambda: ops.dynamic_scatter(feats, coors, reduction), feats)


@for_all(
    batch=BATCHES,
    points=POINTS,
    count=st.integers(1, 9),
    cells=st.tuples(*[st.integers(1, 4)] * 3),
    limit=st.integers(2, 40),
    mode=st.sampled_from(["max", "avg"]),
    spoilt=SPOILT,
)
def test_points_in_boxes_and_their_pooling(seed, batch, points, count, cells, limit, mode, spoilt):
    torch.manual_seed(seed)
    xyz, features = spoil(lattice(batch, points, 3), spoilt), lattice(batch, points, 5)
    boxes = lattice(batch, count, 7) + torch.tensor([0, 0, -1, 2, 2, 2, 0])
    boxes[:, ::2, 6] = 0  # Upright, so that points lie on their faces.
    spoil(boxes, spoilt // 2)
    assert_as_reference(lambda: ops.points_in_boxes_part(xyz, boxes))
    assert_as_reference(lambda: ops.points_in_boxes_all(xyz, boxes))
    assert_as_reference(lambda: roipoint_pool3d(xyz, features, boxes, limit))
    assert_as_reference(lambda: roiaware_pool3d(boxes[0], xyz[0], features[0], cells, limit, mode), features)
