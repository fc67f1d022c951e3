import importlib
import tracemalloc

import numpy as np
import pytest
import torch

import mmops
from mmops.ops import batched_nms, box_iou_quadri, box_iou_rotated, nms_quadri, nms_rotated
from tests.ops import polygons

both_shapes = pytest.mark.parametrize("op", [nms_rotated, nms_quadri])


def crowd(op, count, field, seed=0):
    """Sizes run from specks to boxes that span the field, in clusters as a detector gives them."""
    generator = torch.Generator().manual_seed(seed)
    drawn = torch.rand(count // 3 + 1, 5, generator=generator)
    objects = torch.cat([drawn[:, :2] * field, 3 * 60 ** drawn[:, 2:4], drawn[:, 4:] * 7], dim=1)
    boxes = objects[torch.randint(len(objects), (count,), generator=generator)]
    boxes = boxes + (torch.rand(count, 5, generator=generator) - 0.5) * torch.tensor([4, 4, 4, 4, 0.2])
    scores = torch.randint(200, (count,), generator=generator) / 200
    labels = torch.randint(-1, 3, (count,), generator=generator)
    return boxes if op is nms_rotated else polygons.as_quadrilaterals(boxes), scores, labels


def greedy(ious, scores, threshold, labels=None):
    beats = (ious > threshold) & (True if labels is None else labels[:, None] == labels)
    kept, suppressed = [], torch.zeros(len(scores), dtype=torch.bool)
    for box in sorted(range(len(scores)), key=(-scores).tolist().__getitem__):
        if not suppressed[box]:
            kept.append(box)
            suppressed |= beats[box]
    return kept


@both_shapes
def test_equals_a_greedy_loop_over_shapely(op):
    boxes, scores, labels = crowd(op, 70, 100)
    ious = polygons.shapely_matrix(boxes, boxes)
    for backend in ("cpu", "reference"):
        for threshold, classes in ((0.0, None), (0.1, labels), (0.5, None)):
            with mmops.use_backend(backend):
                dets, kept = op(boxes, scores, threshold, classes)
            assert kept.tolist() == greedy(ious, scores, threshold, classes)
            assert torch.equal(dets, torch.column_stack([boxes, scores])[kept])


@both_shapes
@pytest.mark.parametrize("count", [1, 15, 16, 17, 33, 256, 257, 290, 700, 4400])
def test_cpu_tree_finds_every_pair(op, count):
    """The counts are around those at which the tree gains a level."""
    boxes, scores, labels = crowd(op, count, 25 * count**0.5, seed=count)
    boxes = polygons.with_hostile_values(boxes) if count < 1000 else boxes
    ious = (box_iou_rotated if op is nms_rotated else box_iou_quadri)(boxes, boxes)
    for threshold, classes in ((0.0, labels), (0.05, None), (0.6, None)):
        assert op(boxes, scores, threshold, classes)[1].tolist() == greedy(ious, scores, threshold, classes)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_suppresses_exactly_where_the_reported_iou_is_greater(backend):
    with mmops.use_backend(backend):
        for pair in torch.stack(polygons.draw("corner_on_a_side", 20), dim=1):
            iou = box_iou_rotated(pair[:1], pair[1:]).item()
            assert len(nms_rotated(pair, torch.ones(2), iou)[1]) == 2
            assert len(nms_rotated(pair, torch.ones(2), iou * (1 - 2e-7))[1]) == (1 if iou else 2)


@both_shapes
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_through_batched_nms(op, backend):
    boxes, scores, labels = crowd(op, 120, 60)
    config = {"type": op.__name__, "iou_threshold": 0.2, "split_thr": 10}
    with mmops.use_backend(backend):
        by_class, together = op(boxes, scores, 0.2, labels), op(boxes, scores, 0.2)
        assert len(by_class[1]) > len(together[1]) > 9
        torch.testing.assert_close(batched_nms(boxes, scores, labels, config), by_class)
        torch.testing.assert_close(batched_nms(boxes, scores, labels, config, class_agnostic=True), together)
        for agnostic, expected in ((False, by_class), (True, together)):
            limited = batched_nms(boxes, scores, labels, {**config, "max_num": 9}, agnostic)
            assert torch.equal(limited[1], expected[1][:9])


def test_batched_nms_knows_rotated_boxes_by_their_columns():
    boxes, scores, labels = crowd(nms_rotated, 60, 40)
    result = batched_nms(boxes, scores, labels, {"iou_threshold": 0.1, "clockwise": False})
    torch.testing.assert_close(result, nms_rotated(boxes, scores, 0.1, labels, clockwise=False))
    with pytest.raises(ValueError, match="may have clockwise, got offset"):
        batched_nms(boxes, scores, labels, {"iou_threshold": 0.1, "offset": 1})


@both_shapes
def test_numpy_in_numpy_out(op):
    boxes, scores, labels = crowd(op, 30, 30)
    dets, kept = op(boxes.double().numpy(), scores.numpy(), 0.3, labels.numpy())
    assert dets.dtype == np.float64 and kept.tolist() == op(boxes, scores, 0.3, labels)[1].tolist()


@both_shapes
def test_is_also_where_mmcv_keeps_it(op):
    assert getattr(importlib.import_module("mmops.ops.nms"), op.__name__) is op


def test_two_hundred_thousand_boxes_need_no_matrix():
    """A bit for each pair would be 5 GB."""
    places = torch.cartesian_prod(torch.arange(400.0), torch.arange(250.0)).repeat(2, 1) * 10
    boxes = torch.cat([places, torch.tensor([12, 3, 0.7]).expand(len(places), 3)], dim=1)
    nms_rotated(boxes[:300], torch.ones(300), 0.5)
    tracemalloc.start()
    kept = nms_rotated(boxes, torch.ones(len(boxes)), 0.5)[1]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert torch.equal(kept, torch.arange(100_000))
    assert peak < boxes.nbytes + 64e6
