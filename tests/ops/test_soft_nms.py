import math
import random

import numpy as np
import pytest
import torch

import mmops
from mmops.ops import batched_nms, nms, soft_nms
from mmops.testing import assert_close
from tests.ops.plain_boxes import draw, iou

pytestmark = pytest.mark.usefixtures("backend")


@pytest.fixture(params=["reference", "cpu"])
def backend(request):
    with mmops.use_backend(request.param):
        yield


def oracle(boxes, scores, labels, iou_threshold, sigma, min_score, method, offset):
    rows, live, kept = boxes.tolist(), dict(enumerate(scores.tolist())), {}
    while live:
        best = max(live, key=live.get)
        kept[best] = live.pop(best)
        for other in list(live):
            overlap = iou(rows[best], rows[other], offset) if labels[best] == labels[other] else math.nan
            if method == "gaussian" and overlap > 0:
                live[other] *= math.exp(-(overlap**2) / sigma)
            elif method != "gaussian" and overlap >= iou_threshold:
                live[other] *= 1 - overlap if method == "linear" else 0
            if live[other] < min_score:
                del live[other]
    dets = torch.tensor([[*rows[at], score] for at, score in kept.items()], dtype=torch.float64)
    return dets, torch.tensor(list(kept))


def draw_options(seed):
    rng = random.Random(seed)
    return {
        "iou_threshold": rng.choice([0, 0.3, 0.7]),
        "sigma": rng.choice([0.1, 0.5]),
        "min_score": rng.choice([0, 1e-3, 0.21]),
        "method": ["linear", "naive", "gaussian"][seed % 3],
        "offset": rng.randint(0, 1),
    }


@pytest.mark.parametrize("seed", range(30))
def test_equals_a_plain_loop(seed):
    (boxes, scores), options = draw(seed), draw_options(seed)
    expected = oracle(boxes, scores, [0] * len(boxes), **options)
    assert_close(soft_nms(boxes, scores, **options), expected, rtol=1e-12, atol=0)


@pytest.mark.parametrize("seed", range(18))
def test_classes_never_lower_each_other(seed):
    (boxes, scores), options = draw(seed), draw_options(seed)
    labels, max_num = torch.randint(-1, 3, (len(boxes),)) << 40, [None, 5][seed // 9]
    dets, kept = oracle(boxes, scores, labels.tolist(), **options)
    config = {"type": "soft_nms", "split_thr": 10, "max_num": max_num or -1, **options}
    assert_close(
        batched_nms(boxes, scores, labels, config), (dets[:max_num], kept[:max_num]), rtol=1e-12, atol=0
    )


def test_many_classes_on_threads_equal_each_alone():
    (boxes, scores), labels = draw(0, 1500), torch.arange(1500) % 3
    dets, kept = batched_nms(boxes, scores, labels, {"type": "soft_nms"})
    for label in range(3):
        alone = soft_nms(boxes[label::3], scores[label::3])
        assert_close((dets[kept % 3 == label], kept[kept % 3 == label] // 3), alone)


def test_class_agnostic():
    boxes, scores = draw(0, 40)
    actual = batched_nms(boxes, scores, torch.arange(40), {"type": "soft_nms"}, class_agnostic=True)
    assert_close(actual, soft_nms(boxes, scores))


def test_naive_is_hard_nms():
    boxes, scores = draw(0, 100)
    assert_close(soft_nms(boxes, scores + 1, 0.4, method="Naive"), nms(boxes, scores + 1, 0.4))


def test_numpy_in_numpy_out():
    boxes, scores = np.array([[0, 0, 10, 5], [0, 0, 10, 10.0]])[::-1], np.array([0.9, 0.8], np.float32)
    dets, kept = soft_nms(boxes, scores)
    np.testing.assert_allclose(dets, [[0, 0, 10, 10, 0.9], [0, 0, 10, 5, 0.4]], rtol=1e-6)
    assert isinstance(kept, np.ndarray) and kept.tolist() == [0, 1]


def test_a_misspelt_key_is_named():
    with pytest.raises(ValueError, match=r"'soft_nms' may have .*got min_scor$"):
        batched_nms(*draw(0, 3), torch.arange(3), {"type": "soft_nms", "min_scor": 0.1})
