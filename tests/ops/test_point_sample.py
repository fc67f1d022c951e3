import itertools
import math

import pytest
import torch
from torch.testing import assert_close

from mmops.ops import SimpleRoIAlign, point_sample, rel_roi_point_to_rel_img_point
from mmops.ops.point_sample import (
    abs_img_point_to_rel_img_point,
    bilinear_grid_sample,
    denormalize,
    generate_grid,
    normalize,
    rel_roi_point_to_abs_img_point,
)

ROIS = torch.tensor(
    [[1, 2.0, 3.0, 11.0, 9.0], [0, -5.0, -4.0, 30.0, 25.0], [1, 9.0, 8.0, 1.0, 2.0], [0, 4.0, 4.0, 4.0, 4.0]]
)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def sample_loop(image, x, y, align_corners):
    """Every pixel counts by how near it is."""
    _, height, width = image.shape
    x, y = (x * (width - 1), y * (height - 1)) if align_corners else (x * width - 0.5, y * height - 0.5)
    total = torch.zeros(len(image), dtype=image.dtype)
    for row, column in itertools.product(range(height), range(width)):
        if abs(row - y) < 1 and abs(column - x) < 1:
            total = total + image[:, row, column] * (1 - abs(row - y)) * (1 - abs(column - x))
    return total


def simple_roi_align_loop(features, rois, size, scale, aligned):
    result = features.new_zeros(len(rois), features.shape[1], *size)
    for k, (image, x1, y1, x2, y2) in enumerate(rois.tolist()):
        for row, column in itertools.product(*map(range, size)):
            x = (x1 + (column + 0.5) / size[1] * (x2 - x1)) * scale / features.shape[3]
            y = (y1 + (row + 0.5) / size[0] * (y2 - y1)) * scale / features.shape[2]
            result[k, :, row, column] = sample_loop(features[int(image)], x, y, not aligned)
    return result


@pytest.mark.parametrize("align_corners", [False, True])
def test_point_sample_matches_a_loop(align_corners):
    input, points = torch.randn(2, 7, 5, 3).transpose(1, 3), torch.rand(2, 12, 2) * 1.6 - 0.3
    expected = torch.stack(
        [
            torch.stack([sample_loop(image, x, y, align_corners) for x, y in own.tolist()], dim=1)
            for image, own in zip(input, points, strict=True)
        ]
    )
    assert_close(point_sample(input, points, align_corners), expected)
    assert_close(point_sample(input, points.view(2, 3, 4, 2), align_corners), expected.view(2, 3, 3, 4))


def test_point_sample_passes_options_on():
    input, points = torch.arange(4.0).view(1, 1, 2, 2), torch.tensor([[[0.6, 0.4], [3.0, 3.0]]])
    assert point_sample(input, points, mode="nearest", padding_mode="border").tolist() == [[[1.0, 3.0]]]


def test_gradients():
    input = torch.randn(2, 2, 5, 6, dtype=torch.float64, requires_grad=True)
    points = torch.rand(2, 3, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(point_sample, (input, points))
    assert torch.autograd.gradcheck(lambda input: SimpleRoIAlign(2, 0.5)(input, ROIS), input)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_features_give_the_float32_result_rounded_once(dtype, autocast):
    input, points = torch.randn(2, 3, 9, 300).to(dtype), torch.rand(2, 20, 2)
    for op, where in ((point_sample, points), (SimpleRoIAlign(3, 0.5), ROIS)):
        with torch.autocast("cpu", dtype, enabled=autocast):
            actual = op(input, where)
        assert torch.equal(actual, op(input.float(), where).to(dtype))


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
def test_a_bad_point_gives_nan_there_alone(bad, mode):
    input, points = torch.randn(1, 2, 4, 4, requires_grad=True), torch.rand(1, 3, 2)
    expected = point_sample(input, points, mode=mode).detach()
    points[0, 1, 0], expected[:, :, 1] = bad, math.nan
    actual = point_sample(input, points, mode=mode)
    assert_close(actual, expected, equal_nan=True)
    actual.sum().backward()
    assert input.grad.isfinite().all()


def test_roi_points_become_map_points():
    rois, points = torch.tensor([[7.0, 10, 20, 30, 60]]), torch.tensor([[[0.0, 0], [1, 1], [0.5, 0.25]]])
    expected = torch.tensor([[[0.1, 0.25], [0.3, 0.75], [0.2, 0.375]]])
    for given, img in itertools.product(
        [rois, rois[:, 1:], rois.half()], [[40, 50], torch.empty(0, 1, 40, 50)]
    ):
        assert_close(rel_roi_point_to_rel_img_point(given, points, img, 0.5), expected)


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("shape", [(2, 3, 6, 8), (2, 1, 1, 1), (2, 17, 9, 2)])
def test_simple_roi_align_matches_a_loop_in_the_order_of_the_rois(aligned, shape):
    features = torch.randn(shape)
    expected = simple_roi_align_loop(features, ROIS, (3, 4), 0.5, aligned)
    for given in (
        features,
        features.contiguous(memory_format=torch.channels_last),
        features.mT.contiguous().mT,
    ):
        assert_close(SimpleRoIAlign([3, 4], 0.5, aligned)(given, ROIS), expected)


@pytest.mark.parametrize(("bad", "value"), [(math.nan, math.nan), (-math.inf, math.nan), (1e30, 0.0)])
def test_a_bad_roi_affects_its_own_bins_alone(bad, value):
    features, rois, pool = torch.randn(2, 3, 6, 8), ROIS.clone(), SimpleRoIAlign(2, 0.5)
    expected = pool(features, rois)
    rois[2, 3], expected[2] = bad, value
    assert_close(pool(features, rois), expected, equal_nan=True)


def test_nothing_to_do():
    input = torch.randn(2, 3, 4, 5, requires_grad=True)
    results = [point_sample(input, torch.zeros(2, 0, 2)), SimpleRoIAlign(2, 1.0)(input, ROIS[:0])]
    assert [result.shape for result in results] == [(2, 3, 0), (0, 3, 2, 2)]
    for result in results:
        assert not torch.autograd.grad(result.sum(), input)[0].any()
    assert point_sample(input[:0], torch.zeros(0, 6, 2)).shape == (0, 3, 6)
    assert SimpleRoIAlign(2, 1.0)(input[:0], ROIS[:0]).shape == (0, 3, 2, 2)
    assert rel_roi_point_to_rel_img_point(ROIS[:0], torch.zeros(0, 6, 2), input).shape == (0, 6, 2)


@pytest.mark.parametrize("index", [-1, 2, math.nan])
def test_a_wrong_batch_index_raises_or_when_compiled_gives_nan(index):
    features, rois, pool = torch.randn(2, 3, 6, 8), ROIS.clone(), SimpleRoIAlign(2, 0.5)
    expected = pool(features, rois)
    rois[1, 0], expected[1] = index, math.nan
    with pytest.raises(ValueError, match="rois row 1 has batch index"):
        pool(features, rois)
    assert_close(
        torch.compile(pool, backend="eager", fullgraph=True)(features, rois), expected, equal_nan=True
    )


def test_errors_name_the_cause():
    with pytest.raises(ValueError, match=r"points must have shape \(2, P, 2\), got \(1, 5, 2\)"):
        point_sample(torch.zeros(2, 3, 4, 4), torch.zeros(1, 5, 2))
    with pytest.raises(ValueError, match=r"rel_roi_points must have shape \(4, P, 2\), got \(4, 2\)"):
        rel_roi_point_to_rel_img_point(ROIS, torch.zeros(4, 2), (4, 4))
    with pytest.raises(ValueError, match=r"img must have shape \(N, C, H, W\), got \(3, 4, 4\)"):
        rel_roi_point_to_rel_img_point(ROIS, torch.zeros(4, 1, 2), torch.zeros(3, 4, 4))


def test_a_grid_of_cell_centres_samples_each_pixel():
    maps, centres = torch.randn(3, 2, 2, 4), generate_grid(3, (2, 4), "cpu")
    assert centres[0, :2].tolist() == [[0.125, 0.25], [0.375, 0.25]]
    assert_close(normalize(denormalize(centres)), centres)
    assert_close(bilinear_grid_sample(maps, denormalize(centres).view(3, 2, 4, 2)), maps)


def test_bilinear_grid_sample_has_gradients_for_both():
    maps, grid = torch.randn(1, 2, 3, 4).double(), torch.rand(1, 2, 2, 2).double() * 2.4 - 1.2
    assert torch.autograd.gradcheck(bilinear_grid_sample, (maps.requires_grad_(), grid.requires_grad_()))


def test_points_go_from_their_roi_to_pixels_and_on_to_the_map():
    pixels = rel_roi_point_to_abs_img_point(torch.tensor([[0.0, 2, 4, 6, 12]]), torch.tensor([[[0.5, 0.25]]]))
    assert pixels.tolist() == [[[4, 6]]]
    assert abs_img_point_to_rel_img_point(pixels, (12, 4), 0.5).tolist() == [[[0.5, 0.25]]]
