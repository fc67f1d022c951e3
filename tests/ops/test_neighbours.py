"""Sampling and searching, against loops and SciPy."""

import pytest
import torch
from scipy.spatial import cKDTree

import mmops
from mmops import ops
from mmops.ops.furthest_point_sample import furthest_point_sample_with_features
from mmops.testing import assert_close
from tests.ops import plain_points
from tests.ops.plain_points import CLOUDS

# Within a leaf, past a node, and past two levels of them.
SIZES = (1, 17, 257, 4200)


def two_clouds(kind, size):
    """Also return centres: points of the cloud, and others like them."""
    xyz = torch.stack([CLOUDS[kind](size) for _ in range(2)])
    others = torch.stack([CLOUDS[kind](35) for _ in range(2)])
    return xyz, torch.cat([xyz[:, torch.randint(size, (35,))], others], 1)


def for_each_centre(function, xyz, centres, *options):
    pairs = zip(xyz.numpy(), centres.numpy(), strict=True)
    return [[function(points, centre, *options) for centre in rows] for points, rows in pairs]


def along_x(*positions):
    return torch.tensor([[[x, 0.0, 0.0] for x in positions]])


@pytest.mark.parametrize("kind", CLOUDS)
def test_knn_is_the_start_of_a_stable_sort(host_backend, kind):
    for size in SIZES:
        xyz, centres = two_clouds(kind, size)
        expected = torch.tensor(for_each_centre(plain_points.nearest, xyz, centres, 100))
        for k in (1, 3, 16, 33, 100):
            assert torch.equal(ops.knn(k, xyz, centres).mT, expected[..., :k].int()), (size, k)
        assert torch.equal(ops.knn(5, xyz, centres[:, :2]).mT, expected[:, :2, :5].int())
        assert torch.equal(ops.three_nn(centres, xyz)[1], expected[..., :3].int())


@pytest.mark.parametrize("kind", CLOUDS)
def test_ball_query_takes_the_first_hits(host_backend, kind):
    for size in SIZES:
        xyz, centres = two_clouds(kind, size)
        for options in ((0, 0.05, 4), (0.125, 0.25, 40), (0, 0.12, 70), (0, 5, 16), (0, 1e-30, 2)):
            expected = for_each_centre(plain_points.in_ball, xyz, centres, *options)
            assert ops.ball_query(*options, xyz, centres).tolist() == expected, (size, options)


@pytest.mark.parametrize("kind", CLOUDS)
def test_furthest_sampling_is_greedy(host_backend, kind):
    for size in (*SIZES, 600):
        xyz = two_clouds(kind, size)[0]
        expected = [plain_points.furthest(points, 100) for points in xyz.numpy()]
        assert ops.furthest_point_sample(xyz, 100).tolist() == expected, size


@pytest.mark.parametrize("axes", [1, 2, 64])
def test_knn_measures_along_every_axis(host_backend, axes):
    xyz = torch.randint(9, (2, 301, axes)).float()
    xyz[:, 5::40, -1] = torch.nan
    for k in (1, 20, 310):
        expected = for_each_centre(plain_points.nearest, xyz, xyz[:, :70], k)
        assert ops.knn(k, xyz, xyz[:, :70]).mT.tolist() == expected


@pytest.mark.parametrize("kind", CLOUDS)
def test_centres_as_dense_as_the_points_search_together(kind):
    xyz, centres = CLOUDS[kind](700)[None], CLOUDS[kind](400)[None]
    expected = torch.tensor(for_each_centre(plain_points.nearest, xyz, centres, 3)).int()
    for k in (1, 2, 3):
        assert torch.equal(ops.knn(k, xyz, centres).mT, expected[..., :k])


def test_sampling_every_point_takes_each_once():
    assert ops.furthest_point_sample(torch.rand(1, 5000, 3), 5000)[0].sort().values.tolist() == [*range(5000)]


def test_samples_past_the_last_point_cost_nothing(host_backend):
    assert ops.furthest_point_sample(along_x(0, 1, 3), 10**6).count_nonzero() == 2


@pytest.mark.parametrize("threads", [1, 2])
def test_a_cloud_large_enough_for_thin_slices_and_shared_parts(threads):
    xyz, before = torch.randint(60, (1, 70_000, 3)) / 8, torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        results = ops.knn(9, xyz, xyz[:, :40]).mT, ops.ball_query(0, 0.25, 9, xyz, xyz[:, -70:])
        samples = ops.furthest_point_sample(xyz, 64)
    finally:
        torch.set_num_threads(before)
    assert results[0].tolist() == for_each_centre(plain_points.nearest, xyz, xyz[:, :40], 9)
    assert results[1].tolist() == for_each_centre(plain_points.in_ball, xyz, xyz[:, -70:], 0, 0.25, 9)
    assert samples[0].tolist() == plain_points.furthest(xyz[0].numpy(), 64)


def test_stacked_clouds_are_searched_each_by_itself(host_backend):
    counts, centre_counts = [3000, 0, 5, 1700, 40], [150, 3, 0, 200, 1]
    xyz, centres = torch.rand(sum(counts), 3), torch.rand(sum(centre_counts), 3)
    expected = [
        plain_points.in_ball(points.numpy(), centre, 0.03, 0.08, 5, no_hit=-1)
        for points, rows in zip(xyz.split(counts), centres.split(centre_counts), strict=True)
        for centre in rows.numpy()
    ]
    found = ops.ball_query(0.03, 0.08, 5, xyz, centres, torch.tensor(counts), torch.tensor(centre_counts))
    assert found.tolist() == expected


def test_distances_are_scipys(host_backend):
    target, source = torch.rand(1, 300, 3).double(), torch.rand(1, 900, 3).double()
    expected = cKDTree(source[0]).query(target[0], 3)
    assert_close(
        ops.three_nn(target, source), [torch.tensor(each)[None] for each in expected], check_dtype=False
    )


@pytest.mark.parametrize("sources", [0, 2, 40])
def test_three_nn_counts_every_column(sources):
    target, source = torch.rand(2, 9, 4), torch.rand(2, sources, 4)
    distances, indices = ops.three_nn(target, source)
    expected = (target[:, :, None] - source[:, None]).norm(dim=3).topk(min(sources, 3), largest=False)
    padding = (0, max(3 - sources, 0))
    torch.testing.assert_close(distances, torch.nn.functional.pad(expected.values, padding, value=torch.inf))
    assert torch.equal(indices, torch.nn.functional.pad(expected.indices, padding).int())


def test_three_nn_has_no_gradient():
    assert not ops.three_nn(torch.rand(1, 4, 3, requires_grad=True), torch.rand(1, 4, 3))[0].requires_grad


def test_an_index_that_float32_cannot_hold():
    size = 2**24 + 2
    xyz = torch.full((1, size, 3), torch.nan)
    xyz[0, -1] = 1
    with mmops.use_backend("cpu"):
        assert ops.knn(1, xyz, torch.zeros(1, 1, 3)).item() == size - 1


def test_no_distance_is_too_far(host_backend):
    line = along_x(0, 3e5, 2e5, 4e5)
    assert ops.knn(1, line[:, 1:], line[:, :1]).item() == 1
    assert ops.furthest_point_sample(line, 2).tolist() == [[0, 3]]
    assert ops.chamfer_distance(line[:, :1, :2], line[:, 1:, :2])[2].item() == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_sliced_columns_are_read_as_copies(host_backend, dtype):
    scan = torch.rand(2, 700, 4).to(dtype)
    for op in (
        lambda xyz: ops.furthest_point_sample(xyz, 70),
        lambda xyz: ops.ball_query(0, 0.2, 8, xyz, xyz[:, ::9]),
        lambda xyz: ops.knn(4, xyz[:, ::3]),
        lambda xyz: ops.three_nn(xyz[:, ::9], xyz),
        lambda xyz: ops.chamfer_distance(xyz[:, ::9, :2], xyz[..., 1:]),
    ):
        assert_close(op(scan[..., :3]), op(scan[..., :3].contiguous()), rtol=0, atol=0)


def test_sampling_by_features_is_sampling_by_their_distances(host_backend):
    features = torch.randn(2, 11, 203, dtype=torch.float64)
    distances = torch.cdist(features.mT, features.mT, compute_mode="donot_use_mm_for_euclid_dist")
    samples = furthest_point_sample_with_features(features, 50)
    assert torch.equal(ops.furthest_point_sample_with_dist(distances, 50), samples)
    for matrix, taken in zip(distances, samples.tolist(), strict=True):
        assert taken == [0] + [matrix[taken[:number]].amin(0).argmax().item() for number in range(1, 50)]


def test_the_sampler_joins_its_slices(host_backend):
    xyz, features = along_x(0, 1, 5, 0, 1, 5, 0, 9, 1), torch.tensor([[[0.0, 9, 0] * 3]])
    sampler = ops.PointsSampler([2, 2, 3], ["F-FPS", "FS", "D-FPS"], [3, 6, -1])
    assert sampler(xyz, features).tolist() == [[0, 1, 3, 4, 3, 5, 6, 7, 8]]
    assert ops.PointsSampler([2], ["D-FPS"], [9])(xyz, None).tolist() == [[0, 7]]
    assert ops.PointsSampler([2])(xyz[:, :0], None).tolist() == [[0, 0]]


@pytest.mark.parametrize(
    ("modes", "ranges", "message"),
    [
        (["D-FPS"] * 2, [-1, -1], "-1 only as the last"),
        (["D-FPS"] * 2, [3, 2], "rising"),
        (["D-FPS"] * 2, [3, 6], "within the 5 points"),
        (["D-FPS"] * 2, [5, -1], "within the 5 points"),
        (["D-FPS"], [3, -1], "one length"),
        (["D-FPS", "X"], [3, -1], "must be one of"),
        (["D-FPS", "FS"], [3, -1], "FS needs features"),
    ],
)
def test_the_sampler_refuses(modes, ranges, message):
    with pytest.raises(ValueError, match=message):
        ops.PointsSampler([1, 1], modes, ranges)(torch.rand(1, 5, 3), None)
