"""`rotated_feature_align`, `border_align`, `bezier_align` and `prroi_pool` beside plain loops."""

import itertools
import math
import random

import pytest
import torch

from mmops import ops
from mmops.testing import assert_close

pytestmark = pytest.mark.usefixtures("host_backend")
SEEDS = range(6)


def sample(planes, y, x):
    """Interpolate `(C, H, W)`: clamped up to a pixel off the map, and 0 beyond."""
    _, height, width = planes.shape
    if not (-1 <= y <= height and -1 <= x <= width):
        return 0 * planes[:, 0, 0]
    y, x = min(max(y, 0), height - 1), min(max(x, 0), width - 1)
    rows, columns = {math.floor(y), math.ceil(y)}, {math.floor(x), math.ceil(x)}
    return sum(planes[:, r, c] * (1 - abs(y - r)) * (1 - abs(x - c)) for r in rows for c in columns)


def drawn(seed, groups=1):
    """Return a source of numbers, and maps of a random size in a random memory format."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    shape = draw.randint(1, 2), groups * draw.choice([1, 3, 17]), draw.randint(1, 6), draw.randint(1, 6)
    memory_format = draw.choice([torch.contiguous_format, torch.channels_last])
    return draw, torch.randn(shape).double().contiguous(memory_format=memory_format).requires_grad_()


def uniform(*shape, low, high):
    return torch.empty(shape, dtype=torch.float64).uniform_(low, high)


def assert_same_with_gradients(actual, expected, *leaves):
    upstream = torch.randn_like(expected)
    assert_close(actual, expected)
    assert_close(*[torch.autograd.grad(each, leaves, upstream) for each in (actual, expected)])


@pytest.mark.parametrize("seed", SEEDS)
def test_rotated_feature_align_adds_the_samples_at_each_box(seed):
    (_, maps), points = drawn(seed), (1, 5)[seed % 2]
    images, _, height, width = maps.shape
    boxes, expected = uniform(images, height, width, 5, low=-4, high=14), maps.clone()
    for image, row, column in itertools.product(range(images), range(height), range(width)):
        y, x, w, h, angle = boxes[image, row, column].tolist()
        corners = [complex(u * w, v * h) / 2 for u in (1, -1) for v in (1, -1)]
        for offset in [0, *corners][:points]:
            point = (complex(x, y) + offset * complex(math.cos(angle), math.sin(angle))) / 2
            expected[image, :, row, column] += sample(maps[image], point.imag, point.real)
    assert_same_with_gradients(ops.rotated_feature_align(maps, boxes, 0.5, points), expected, maps)


@pytest.mark.parametrize("seed", SEEDS)
def test_border_align_takes_the_largest_sample_of_each_side(seed):
    draw, maps = drawn(seed, groups=4)
    boxes, steps = uniform(len(maps), 5, 4, low=-2, high=7), draw.randint(1, 6)
    expected = maps.new_zeros(len(maps), maps.shape[1] // 4, 5, 4)
    for image, box, side in itertools.product(range(len(maps)), range(5), range(4)):
        x1, y1, x2, y2 = boxes[image, box].tolist()
        start, end = [((x1, y1), (x2, y1)), ((x1, y1), (x1, y2)), ((x2, y2), (x1, y2)), ((x2, y2), (x2, y1))][
            side
        ]
        xs, ys = (
            torch.linspace(a, b, steps + 1, dtype=maps.dtype).tolist()
            for a, b in zip(start, end, strict=True)
        )
        samples = [sample(maps[image].chunk(4)[side], y, x) for x, y in zip(xs, ys, strict=True)]
        expected[image, :, box, side] = torch.stack(samples).max(0).values
    assert_same_with_gradients(ops.BorderAlign(steps)(maps, boxes), expected, maps)


def test_of_equal_samples_the_first_on_each_side_gets_the_gradient():
    maps = torch.ones(1, 4, 3, 3, requires_grad=True)
    ops.border_align(maps, torch.tensor([[[0.0, 0, 2, 2]]]), 2).sum().backward()
    assert maps.grad.nonzero()[:, 1:].tolist() == [[0, 0, 0], [1, 0, 0], [2, 2, 2], [3, 2, 2]]


def test_a_side_that_ends_on_the_maps_edge_samples_it():
    """Three float32 steps from 0.8 come to just over 4."""
    pooled = ops.border_align(-torch.ones(1, 4, 4, 4), torch.tensor([[[0.8, 0.8, 4, 4]]]), 3)
    assert_close(pooled, -torch.ones(1, 1, 1, 4))


def de_casteljau(points, t):
    while len(points) > 1:
        points = [a + (b - a) * t for a, b in itertools.pairwise(points)]
    return points[0]


@pytest.mark.parametrize("seed", SEEDS)
def test_bezier_align_averages_upright_bins_between_the_curves(seed):
    (draw, maps), ratio, aligned = drawn(seed), seed % 3, seed % 2 == 0
    rows, columns = draw.randint(1, 3), draw.randint(1, 3)
    beziers = torch.cat([uniform(4, 1, low=0, high=len(maps)).floor(), uniform(4, 16, low=-3, high=14)], 1)
    beziers[0, 1:] /= 10  # Smaller than a pixel.
    expected = maps.new_zeros(4, maps.shape[1], rows, columns)
    for roi, row, column in itertools.product(range(4), range(rows), range(columns)):
        points = [complex(x, y) / 2 for x, y in beziers[roi, 1:].view(8, 2).tolist()]
        curves = points[:4], points[:3:-1]
        centre = de_casteljau([de_casteljau(curve, column / columns) for curve in curves], row / rows)
        offsets = []
        for part, bins in (("imag", rows), ("real", columns)):
            size = max(*[abs(getattr(curve[0] - curve[3], part)) for curve in curves], 1 - aligned) / bins
            count = ratio or math.ceil(size)
            offsets.append([size * ((n + 0.5) / count - 0.5) - aligned / 2 for n in range(count)])
        planes = maps[int(beziers[roi, 0])]
        samples = [sample(planes, centre.imag + y, centre.real + x) for y, x in itertools.product(*offsets)]
        expected[roi, :, row, column] = torch.stack(samples).mean(0)
    actual = ops.BezierAlign((rows, columns), 0.5, ratio, aligned)(maps, beziers)
    assert_same_with_gradients(actual, expected, maps)


def test_level_curves_get_a_sample_with_the_defaults():
    """Their ends are equally high, so the region's height is 0. mmcv takes no samples there, and gives 0."""
    beziers = torch.tensor([[0.0, 2, 2, 3, 2, 4, 2, 5, 2, 5, 4, 4, 4, 3, 4, 2, 4]])
    assert_close(ops.bezier_align(torch.ones(1, 1, 8, 8), beziers, 2), torch.ones(1, 1, 2, 2))


def tent_means(start, end, bins, length):
    """Return `(bins, length)`, from the antiderivative of each pixel's tent."""
    edges = start + (end - start) * torch.arange(bins + 1) / bins
    x = (edges[:, None] - torch.arange(length)).clamp(-1, 1)
    return (x - x * x.abs() / 2).diff(dim=0) * bins / (end - start)


@pytest.mark.parametrize("seed", SEEDS)
def test_prroi_pool_integrates_the_bilinear_surface(seed):
    draw, maps = drawn(seed)
    rows, columns = draw.randint(1, 4), draw.randint(1, 4)
    starts, sides = uniform(6, 2, low=-5, high=10), uniform(6, 2, low=0.1, high=12)
    rois = torch.cat([uniform(6, 1, low=0, high=len(maps)).floor(), starts, starts + sides], 1)
    rois[0, 1:] = torch.tensor([-2, 0, 2 * columns - 2, 2 * rows])  # Every edge is on a pixel.
    expected = [
        tent_means(y1 / 2, y2 / 2, rows, maps.shape[2])
        @ maps[int(image.detach())]
        @ tent_means(x1 / 2, x2 / 2, columns, maps.shape[3]).T
        for image, x1, y1, x2, y2 in rois.requires_grad_()
    ]
    actual = ops.PrRoIPool((rows, columns), 0.5)(maps, rois)
    assert_same_with_gradients(actual, torch.stack(expected), maps, rois)


def test_prroi_pool_is_the_limit_of_dense_sampling():
    maps, rois = torch.randn(1, 2, 7, 8), torch.tensor([[0, 0.6, 1.3, 6.2, 5.1]])
    assert_close(
        ops.prroi_pool(maps, rois, 3), ops.roi_align(maps, rois, 3, 1.0, 128, "avg", False), atol=1e-3
    )


def test_a_tiny_roi_gives_the_sample_and_its_slope():
    ramp = (10 * torch.arange(5.0)[:, None] + torch.arange(5.0)).view(1, 1, 5, 5)
    rois = torch.tensor([[0, 2.25, 1.5, 2.250001, 1.500001]], requires_grad=True)
    pooled = ops.prroi_pool(ramp, rois, 7)
    assert_close(pooled, torch.full((1, 1, 7, 7), 17.25))
    assert_close(torch.autograd.grad(pooled.mean(), rois)[0], torch.tensor([[0, 0.5, 5, 0.5, 5]]))


def test_an_empty_or_inverted_roi_gives_zeros_and_no_gradient():
    maps = torch.randn(1, 2, 6, 6, requires_grad=True)
    rois = torch.tensor([[0.0, 2, 1, 2, 4], [0, 1, 4, 5, 2], [0, 5, 4, 1, 2]], requires_grad=True)
    pooled = ops.prroi_pool(maps, rois, 7)
    assert not any(each.any() for each in (pooled, *torch.autograd.grad(pooled.sum(), (maps, rois))))


def test_prroi_pool_takes_float64_and_an_int_size():
    pooled = ops.prroi_pool(torch.ones(1, 1, 5, 5).double(), torch.tensor([[0.0, 1, 1, 3, 4]]).double(), 2)
    assert_close(pooled, torch.ones(1, 1, 2, 2).double())


@pytest.mark.parametrize(
    ("op", "shape", "option"),
    [
        (ops.border_align, (2, 6, 4), 3),
        (ops.bezier_align, (6, 17), 3),
        (ops.rotated_feature_align, (60, 5), 1),
    ],
    ids=["border", "bezier", "rotated"],
)
def test_channels_last_gives_what_contiguous_input_gives(op, shape, option):
    maps, coordinates = torch.randn(2, 8, 5, 6), 2 * torch.rand(shape)
    expected = op(maps, coordinates, option)
    assert_close(op(maps.contiguous(memory_format=torch.channels_last), coordinates, option), expected)
