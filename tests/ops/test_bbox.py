import math

import pytest
import torch
from torchvision.ops import box_area, box_iou

import mmops
from mmops.ops import bbox_overlaps
from mmops.testing import assert_close
from tests.ops.plain_boxes import draw, iou

pytestmark = pytest.mark.usefixtures("backend")


@pytest.fixture(params=["reference", "cpu"])
def backend(request):
    with mmops.use_backend(request.param):
        yield


@pytest.mark.parametrize("rows, columns", [(1, 1), (16, 17), (65, 4100), (2100, 3)])
@pytest.mark.parametrize("offset", [0, 1])
def test_equals_torchvision(rows, columns, offset):
    first, second = draw(0, rows)[0].float(), draw(2, columns)[0].float()
    grown = [boxes.double() + torch.tensor([0, 0, offset, offset]) for boxes in (first, second)]
    over_union, areas = box_iou(*grown), (box_area(grown[0])[:, None], box_area(grown[1]))
    over_first = over_union / (1 + over_union) * sum(areas) / areas[0]
    assert_close(bbox_overlaps(first, second, offset=offset), over_union.float())
    assert_close(bbox_overlaps(first, second, "IoF", offset=offset), over_first.float())


@pytest.mark.parametrize("count", [1, 15, 16, 4100])
def test_aligned_pairs_with_broken_boxes(count):
    first, second = draw(1, count)[0], draw(3, count)[0]
    finite = (first.isfinite() & second.isfinite()).all(1)
    plain = torch.tensor([iou(a, b) for a, b in zip(first.tolist(), second.tolist(), strict=True)])
    expected = plain.nan_to_num(0).masked_fill(~finite, math.nan)
    assert_close(bbox_overlaps(first, second, aligned=True), expected.double())
