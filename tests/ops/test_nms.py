"""NMS against a plain loop and torchvision."""

import functools

import numpy as np
import pytest
import torch
import torchvision
from torch.autograd import forward_ad

from mmops.ops import batched_nms, nms, nms_rotated
from mmops.testing import assert_close

pytestmark = pytest.mark.usefixtures("host_backend")


def loop_nms(boxes, scores, threshold, offset):
    def area(x1, y1, x2, y2):
        return max(x2 - x1 + offset, 0) * max(y2 - y1 + offset, 0)

    def iou(a, b):
        shared = area(max(a[0], b[0]), max(a[1], b[1]), min(a[2], b[2]), min(a[3], b[3]))
        return shared / (area(*a) + area(*b) - shared)

    kept = []
    for box in sorted(range(len(boxes)), key=lambda at: -scores[at]):
        if all(iou(boxes[box], boxes[other]) <= threshold for other in kept):
            kept.append(box)
    return kept


def random_boxes(count, field=300.0, dtype=torch.float32):
    centres, sides = torch.rand(count, 2) * field, 2 * 50 ** torch.rand(count, 2)
    return torch.cat([centres - sides / 2, centres + sides / 2], dim=1).to(dtype), torch.randperm(count).to(
        dtype
    )


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("threshold", [0, 0.2, 0.6])
def test_nms_is_the_loop(threshold, offset):
    boxes, scores = random_boxes(250, 80, torch.float64)
    scores = scores // 10
    dets, kept = nms(boxes, scores, threshold, offset)
    assert kept.tolist() == loop_nms(boxes.tolist(), scores.tolist(), threshold, offset)
    assert_close(dets, torch.cat([boxes, scores[:, None]], dim=1)[kept])


@pytest.mark.parametrize("threshold", [0, 0.05, 0.3, 0.5, 0.8, 1])
def test_nms_is_torchvisions(threshold):
    boxes, scores = random_boxes(2500)
    assert_close(nms(boxes, scores, threshold)[1], torchvision.ops.nms(boxes, scores, threshold))


def test_batched_nms_is_torchvisions():
    boxes, scores = random_boxes(3000, 100)
    labels = torch.randint(-3, 4, (3000,))
    expected = torchvision.ops.batched_nms(boxes, scores, labels, 0.4)
    assert_close(batched_nms(boxes, scores, labels, {"iou_threshold": 0.4})[1], expected)


def test_filters():
    boxes, scores = random_boxes(300, 80)
    kept = nms(boxes, scores, 0.5)[1]
    assert_close(nms(boxes, scores, 0.5, score_threshold=200)[1], kept[scores[kept] > 200])
    assert_close(nms(boxes, scores, 0.5, max_num=9)[1], kept[:9])


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_numpy_in_numpy_out(dtype):
    table = np.array([[30, 30, 40, 40, 0.7], [0, 0, 10, 11, 0.8], [0, 0, 10, 10, 0.9]], dtype)[::-1]
    table.flags.writeable = False
    dets, kept = nms(table[:, :4], table[:, 4], 0.5)
    np.testing.assert_array_equal(kept, np.array([0, 2]), strict=True)
    np.testing.assert_array_equal(dets, table[[0, 2]], strict=True)


def test_detections_carry_gradients():
    boxes = torch.tensor([[0.0, 0, 9, 9], [0, 0, 9, 8]], requires_grad=True)
    nms(boxes, torch.tensor([0.1, 0.2]), 0.5)[0].sum().backward()
    assert boxes.grad.tolist() == [[0] * 4, [1] * 4]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("score_dtype", [None, torch.float32, torch.float64])
@pytest.mark.parametrize(
    "form", [torch.clone, lambda each: each.repeat_interleave(2, 0)[::2], torch._neg_view]
)
def test_detections_are_the_kept_rows(dtype, score_dtype, form):
    boxes, scores = random_boxes(60, 50)
    boxes, scores = boxes.to(dtype), form(scores.to(score_dtype or dtype))
    dets, kept = nms(boxes, scores, 0.3)
    assert 0 < len(kept) < 60
    torch.testing.assert_close(dets, torch.cat([boxes, scores[:, None]], 1)[kept], rtol=0, atol=0)
    assert dets.resize_(1000).shape == kept.resize_(1000).shape


def test_detections_carry_tangents():
    boxes = torch.tensor([[0.0, 0, 9, 9], [0, 0, 9, 8]])
    with forward_ad.dual_level():
        dets, _ = nms(forward_ad.make_dual(boxes, boxes * 2), torch.tensor([0.1, 0.2]), 0.5)
        assert forward_ad.unpack_dual(dets).tangent.tolist() == [[0, 0, 18, 16, 0]]


def test_no_config_only_sorts():
    boxes, scores = random_boxes(20)
    assert_close(batched_nms(boxes, scores, torch.zeros(20), None)[1], scores.argsort(descending=True))


def test_class_agnostic_holds_past_split_thr_and_the_config_is_kept():
    boxes, scores = random_boxes(200, 50)
    labels, expected = torch.arange(200), nms(boxes, scores, 0.3)
    config = {"type": "NMS", "iou_threshold": 0.3, "split_thr": 10, "class_agnostic": True}
    assert_close(batched_nms(boxes, scores, labels, config), expected)
    assert config == {"type": "NMS", "iou_threshold": 0.3, "split_thr": 10, "class_agnostic": True}
    assert_close(batched_nms(boxes, scores, labels, {"iou_threshold": 0.3}, class_agnostic=True), expected)


def test_the_older_name_of_the_threshold():
    boxes, scores = random_boxes(50, 20)
    assert_close(batched_nms(boxes, scores, torch.zeros(50), {"iou_thr": 0.3}), nms(boxes, scores, 0.3))
    assert_close(nms(boxes, scores, iou_thr=0.3), nms(boxes, scores, 0.3))


@pytest.mark.parametrize("split_thr, calls", [(10_000, 1), (10, 3)])
@pytest.mark.parametrize("max_num", [-1, 7])
def test_a_function_of_the_users_is_called_though_it_is_named_nms(split_thr, calls, max_num):
    seen = []

    @functools.wraps(nms)
    def own(boxes, scores, overlap, max_num=-1):
        seen.append(len(boxes))
        dets, kept = nms(boxes, scores, overlap, max_num=max_num)
        return dets / 2, kept

    boxes, scores = random_boxes(90, 30, torch.float64)
    call = boxes - 40, scores, torch.arange(90) % 3 - 1
    config = {"type": own, "overlap": 0.3, "split_thr": split_thr, "max_num": max_num}
    dets, kept = batched_nms(*call, config)
    expected, expected_kept = batched_nms(*call, {"type": nms, "iou_threshold": 0.3, "max_num": max_num})
    assert len(seen) == calls and sum(seen) == 90
    assert_close((dets, kept), (expected * torch.tensor([1, 1, 1, 1, 0.5]), expected_kept))


@pytest.mark.parametrize("count", [0, 40])
def test_a_function_of_the_users_on_rotated_boxes_or_as_one_class(count):
    call = (
        torch.rand(count, 5) * 9 - torch.tensor([9, 9, 0, 0, 0]),
        torch.rand(count),
        torch.arange(count) % 2,
    )
    own = {"type": functools.partial(nms_rotated, iou_threshold=0.1)}
    for agnostic in (False, True):
        assert_close(batched_nms(*call, own, agnostic), batched_nms(*call, {"iou_threshold": 0.1}, agnostic))


def test_boxes_of_five_columns_are_rotated():
    boxes = torch.tensor([[0, 0, 10, 2, 0], [0, 0, 10, 2, 1.57], [0, 0, 10, 2, 0.01]])
    dets, kept = batched_nms(boxes, torch.tensor([0.9, 0.8, 0.7]), torch.zeros(3), {"iou_threshold": 0.5})
    assert kept.tolist() == [0, 1] and dets.shape == (2, 6)


def test_the_submodule_has_the_names_that_mmcv_has_there():
    from mmops.ops.nms import nms_match, nms_quadri, nms_rotated, soft_nms

    assert all(map(callable, (nms_match, nms_quadri, nms_rotated, soft_nms)))
