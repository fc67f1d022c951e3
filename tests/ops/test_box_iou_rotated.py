import functools
import math

import numpy as np
import pytest
import shapely
import torch

import mmops
from mmops.ops import box_iou_quadri, box_iou_rotated
from tests.ops import polygons

close = functools.partial(torch.testing.assert_close, rtol=0, atol=1e-4, check_dtype=False, equal_nan=True)
every_kind = pytest.mark.parametrize("kind", polygons.KINDS)


@pytest.fixture(params=["cpu", "reference"])
def backend(request):
    with mmops.use_backend(request.param):
        yield


@functools.cache
def case(kind, dtype, mode, quadrilaterals):
    first, second = polygons.draw(kind, 300, dtype)
    if quadrilaterals:
        first, second = polygons.as_quadrilaterals(first), polygons.as_quadrilaterals(second)
        # Rounding the corners of a sliver can cross its sides, which Shapely refuses.
        valid = [shapely.is_valid(shapely.polygons(polygons.corners(each))) for each in (first, second)]
        first, second = first[valid[0] & valid[1]], second[valid[0] & valid[1]]
    return first, second, polygons.shapely_overlaps(first, second, mode)


@every_kind
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("op", [box_iou_rotated, box_iou_quadri])
def test_equals_shapely(backend, op, dtype, kind):
    for mode in ("iou", "iof"):
        first, second, expected = case(kind, dtype, mode, op is box_iou_quadri)
        result = op(first, second, mode, aligned=True)
        assert len(result) > 100 and result.min() >= 0 and result.max() <= 1
        close(result, expected)
        close(op(first[:40], second[:40], mode).diagonal(), expected[:40])
    close(op(second, first, aligned=True), op(first, second, aligned=True), atol=1e-6)


@every_kind
def test_other_ways_to_write_a_box_change_nothing(backend, kind):
    first, second = polygons.draw(kind, 200, torch.float64)
    iou = functools.partial(box_iou_rotated, aligned=True)
    expected, turn = iou(first, second), torch.tensor([0, 0, 0, 0, math.pi], dtype=torch.float64)
    close(iou(first + turn, second), expected)
    close(iou(first, second[:, [0, 1, 3, 2, 4]] + turn / 2), expected)
    shift, flip = torch.tensor([1e4, -7e3, 0, 0, 0]), torch.tensor([1, 1, 1, 1, -1])
    close(iou(first + shift, second + shift), expected)
    close(iou(first * flip, second * flip, clockwise=False), expected, atol=0)


def test_any_order_of_a_convex_quadrilaterals_corners(backend):
    first, second = (polygons.as_quadrilaterals(each) for each in polygons.draw("anywhere", 300))
    expected = polygons.shapely_overlaps(first, second)
    orders = torch.rand(2, 300, 4, 1, generator=torch.Generator().manual_seed(0)).argsort(2)
    shuffled = torch.stack([first, second]).view(2, -1, 4, 2).take_along_dim(orders, 2).flatten(2)
    close(box_iou_quadri(*shuffled, aligned=True), expected)


@pytest.mark.parametrize("mode", ["iou", "iof"])
def test_quadrilaterals_on_a_small_lattice(backend, mode):
    """These are often not convex, or triangles, and share corners and parts of sides."""
    points = np.random.default_rng(0).integers(0, 6, (3000, 4, 2))
    boxes = torch.from_numpy(points[shapely.is_valid(shapely.polygons(points))]).flatten(1).float()
    first, second = boxes[:500], boxes[500:1000]
    close(
        box_iou_quadri(first, second, mode, True), polygons.shapely_overlaps(first, second, mode), atol=1e-6
    )


@pytest.mark.parametrize("form", [torch.clone, polygons.as_quadrilaterals])
def test_boxes_that_are_apart_give_exactly_zero(backend, form):
    first, second = (form(each) for each in polygons.draw("anywhere", 3000))
    outlines = [shapely.polygons(polygons.corners(each)) for each in (first, second)]
    result = (box_iou_rotated if form is torch.clone else box_iou_quadri)(first, second, aligned=True)
    assert torch.equal(result == 0, torch.from_numpy(shapely.disjoint(*outlines)))


def test_a_corner_that_has_diverged(backend):
    """A spike that is 1e30 long covers what one of 1e9 covers, and overlaps others as that does."""
    generator = torch.Generator().manual_seed(0)
    boxes = polygons.as_quadrilaterals(polygons.draw("anywhere", 60)[0])
    moved = torch.randint(8, (60, 1), generator=generator)
    signs = torch.randint(2, (60, 1), generator=generator) * 2.0 - 1
    long, longer = (boxes.scatter(1, moved, signs * length) for length in (1e9, 1e30))
    close(box_iou_quadri(boxes, longer, "iof"), box_iou_quadri(boxes, long, "iof"))
    close(box_iou_quadri(longer, longer), box_iou_quadri(long, long))


def test_reported_identical_boxes(backend):
    box = torch.tensor([[0, 0, 180.6422271729, 136.3633728027, 0.9559648633]])
    assert box_iou_rotated(box, box).item() == 1


def test_reported_sliver(backend):
    sliver = torch.tensor([[135.07, 406.72, 7.9445e-7, 1971.1, 1.7708]])
    box = torch.tensor([[151.008, 436.2173, 302.0159, 313.7347, 3.1184]])
    for pair in ((sliver, box), (box, sliver)):
        close(box_iou_rotated(*pair)[0], polygons.shapely_overlaps(*pair), atol=0, rtol=1e-4)
    assert 0 < box_iou_rotated(sliver, box).item() < 1e-8
    assert box_iou_rotated(sliver, sliver).item() == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_halves_give_the_float32_result_rounded_once(backend, dtype):
    first, second = (
        (each * torch.tensor([9, 9, 9, 9, 1])).to(dtype) for each in polygons.draw("anywhere", 30)
    )
    assert torch.equal(
        box_iou_rotated(first, second), box_iou_rotated(first.float(), second.float()).to(dtype)
    )


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (1, 1100), (1100, 3), (70, 513), (33, 17)])
@pytest.mark.parametrize("op", [box_iou_rotated, box_iou_quadri])
def test_cpu_equals_reference_with_hostile_values(op, rows, columns):
    first, second = polygons.draw("anywhere", max(rows, columns), seed=rows)
    if op is box_iou_quadri:
        first, second = polygons.as_quadrilaterals(first), polygons.as_quadrilaterals(second)
    first, second = polygons.with_hostile_values(first, 1), polygons.with_hostile_values(second, 2)
    for args in ((first[:rows], second[:columns]), (first, second, "iof", True)):
        with mmops.use_backend("reference"):
            expected = op(*args)
        result = op(*args)
        assert not ((result < 0) | (result > 1)).any()
        close(result, expected)


def test_cpu_blocks_join_up(monkeypatch):
    first, second = polygons.draw("anywhere", 50)
    whole = box_iou_rotated(first, second)
    monkeypatch.setattr("mmops.backends.cpu.box_iou_rotated.BLOCK", 16)
    assert torch.equal(box_iou_rotated(first, second[:37]), whole[:, :37])
    assert torch.equal(box_iou_rotated(first, second, aligned=True), whole.diagonal())
