"""Moving features between points, against indexing."""

import pytest
import torch

import mmops
from mmops import ops
from mmops.layout import LayoutTensor
from mmops.testing import assert_close


def indexed(features, indices):
    return torch.stack([cloud[:, chosen] for cloud, chosen in zip(features, indices, strict=True)])


def assert_same_with_gradients(actual, expected, *inputs):
    upstream = torch.randn_like(expected)
    assert_close(*([each, *torch.autograd.grad(each, inputs, upstream)] for each in (actual, expected)))


@pytest.mark.parametrize("channels", [1, 4, 7])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.int16])
def test_gathering_grouping_and_interpolating_are_indexing(host_backend, channels, dtype):
    whole = torch.randn(3, 9, 50, requires_grad=True)
    features, indices, weight = whole[:, :channels], torch.randint(50, (3, 20, 3)), torch.rand(3, 20, 3)
    given = indices.to(dtype)
    assert_same_with_gradients(
        ops.gather_points(features, given[..., 1]), indexed(features, indices[..., 1]), whole
    )
    assert_same_with_gradients(ops.grouping_operation(features, given), indexed(features, indices), whole)
    expected = (indexed(features, indices) * weight[:, None]).sum(3)
    assert_same_with_gradients(ops.three_interpolate(features, given, weight), expected, whole)


def test_stacked_indices_count_within_their_cloud(host_backend):
    counts, rows = [7, 30, 2, 11], [5, 0, 9, 40]
    features = torch.randn(sum(counts), 35, requires_grad=True)
    indices = [torch.randint(count, (each, 6)) for count, each in zip(counts, rows, strict=True)]
    expected = torch.cat([cloud[at].mT for cloud, at in zip(features.split(counts), indices, strict=True)])
    stack = torch.cat(indices), torch.tensor(counts), torch.tensor(rows)
    grouped = ops.grouping_operation(features, *stack)
    assert_same_with_gradients(grouped, expected, features)
    tagged = ops.grouping_operation(LayoutTensor(features, "?C"), *stack)
    assert_close(tagged, LayoutTensor(expected.mT, "??C"))


def test_more_than_two_million_positions(host_backend):
    indices = torch.randint(1000, (1, 2**16 + 1, 32), dtype=torch.int32)
    assert torch.equal(
        ops.grouping_operation(torch.arange(1000.0).view(1, 1, -1), indices)[0], indices.float()
    )


def test_backward_gives_the_same_bits_on_any_number_of_threads():
    features, indices = torch.randn(1, 32, 100, requires_grad=True), torch.randint(100, (1, 5000, 3))
    scores, bank = torch.randn(1, 5000, 3, 4), torch.randn(1, 100, 4, 20, requires_grad=True)
    outputs = [
        ops.grouping_operation(features, indices),
        ops.three_interpolate(features, indices, torch.rand(1, 5000, 3)),
        ops.assign_score_withk(scores, bank, 2 * bank, indices),
    ]
    upstream, threads, gradients = [torch.randn_like(each) for each in outputs], torch.get_num_threads(), []
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            gradients.append(torch.autograd.grad(outputs, (features, bank), upstream, retain_graph=True))
    finally:
        torch.set_num_threads(threads)
    assert_close(*gradients, rtol=0, atol=0)


def test_features_may_change_in_place_before_backward(host_backend):
    leaf = torch.randn(1, 2, 3, requires_grad=True)
    features = leaf * 1
    gathered = ops.gather_points(features, torch.tensor([[2, 2, 0]]))
    features.relu_()
    assert torch.autograd.grad(gathered.sum(), leaf)[0].tolist() == [[[1, 0, 2]] * 2]


def test_reference_gives_nan_for_an_index_that_no_host_has_checked():
    gather = mmops.list_backends()[-1].find_kernel("gather_points").function
    assert gather(torch.ones(1, 1, 2), torch.tensor([[1, 2, -1]])).isnan().tolist() == [[[False, True, True]]]


def test_assign_score_withk_is_its_formula(host_backend):
    inputs = [torch.randn(shape, requires_grad=True) for shape in [(2, 5, 4, 3), *[(2, 9, 3, 21)] * 2]]
    (scores, points, centres), indices = inputs, torch.randint(-1, 10, (2, 5, 4))
    expected = torch.zeros(2, 21, 5, 4)
    for cloud, centre, neighbour in torch.cartesian_prod(*map(torch.arange, indices.shape)).tolist():
        own, other = indices[cloud, centre, [0, neighbour]].tolist()
        if own in range(9) and other in range(9):
            differences = points[cloud, other] - centres[cloud, own]
            expected[cloud, :, centre, neighbour] = scores[cloud, centre, neighbour] @ differences
    assert_same_with_gradients(ops.assign_score_withk(*inputs, indices, "avg"), expected, *inputs)


@pytest.fixture
def scene():
    return [torch.rand(shape, requires_grad=True) for shape in [(2, 60, 3), (2, 7, 3), (2, 5, 60)]]


def test_query_and_group_gives_offsets_then_features(host_backend, scene):
    xyz, centres, features = scene
    group = ops.QueryAndGroup(
        0.4, 6, 0.1, return_grouped_xyz=True, normalize_xyz=True, return_grouped_idx=True
    )
    grouped, positions, indices = group(*scene)
    assert torch.equal(indices, ops.ball_query(0.1, 0.4, 6, xyz, centres))
    assert torch.equal(positions, indexed(xyz.mT, indices))
    offsets = (indexed(xyz.mT, indices) - centres.mT[..., None]) / 0.4
    assert_same_with_gradients(grouped, torch.cat([offsets, indexed(features, indices)], 1), *scene)


def test_no_radius_groups_the_nearest(host_backend, scene):
    xyz, centres, features = scene
    nearest = torch.cdist(centres, xyz).argsort(2)[..., :4]
    assert torch.equal(ops.QueryAndGroup(None, 4, use_xyz=False)(*scene), indexed(features, nearest))
    assert ops.QueryAndGroup(None, 4)(xyz, centres).shape == (2, 3, 7, 4)


def test_uniform_sampling_pads_evenly_with_the_distinct_hits(scene):
    group = ops.QueryAndGroup(0.3, 3000, uniform_sample=True, return_unique_cnt=True, return_grouped_idx=True)
    _, counts, indices = group(*scene)
    assert (counts.dtype, indices.dtype) == (torch.float32, torch.int32)
    found = ops.ball_query(0, 0.3, 60, *scene[:2])
    for hits, count, row in zip(found.flatten(0, 1), counts.flatten(), indices.flatten(0, 1), strict=True):
        distinct, repeats = row.unique(return_counts=True)
        assert distinct.tolist() == hits.unique().tolist() == row[: int(count)].tolist()
        assert repeats.max() < 1.6 * repeats.min()


def test_an_empty_cloud_groups_to_zeros(scene):
    xyz, centres, features = scene
    grouped = ops.QueryAndGroup(0.3, 4)(xyz[:, :0], centres, features[..., :0])
    assert grouped.shape == (2, 8, 7, 4)
    assert not grouped[:, 3:].any()
    assert not torch.autograd.grad(grouped.sum(), features)[0].any()


def test_group_all(scene):
    xyz, _, features = scene
    assert torch.equal(ops.GroupAll()(xyz, None, features)[:, :, 0], torch.cat([xyz.mT, features], 1))
    assert torch.equal(ops.GroupAll(False)(xyz, None, features)[:, :, 0], features)
    assert torch.equal(ops.GroupAll(False)(xyz, None)[:, :, 0], xyz.mT)


def test_tagged_features_keep_their_channels_last(scene):
    xyz, centres, features = scene
    grouped = ops.QueryAndGroup(0.3, 4)(xyz, centres, LayoutTensor(features.mT, "N?C"))
    assert grouped.layout == "N??C"
    assert torch.equal(grouped.data.permute(0, 3, 1, 2), ops.QueryAndGroup(0.3, 4)(*scene))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_radius": None, "normalize_xyz": True}, "needs a max_radius"),
        ({"max_radius": 1, "return_unique_cnt": True}, "needs uniform_sample"),
        ({"max_radius": 1, "use_xyz": False}, "there must be features"),
    ],
)
def test_query_and_group_refuses(scene, options, message):
    with pytest.raises(ValueError, match=message):
        ops.QueryAndGroup(sample_num=4, **options)(*scene[:2])
