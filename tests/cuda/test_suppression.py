"""The sweep of the Triton NMS, across words and panels."""

from math import inf, nan
from unittest import mock

import pytest
import torch

import mmops
from mmops.backends import cuda
from mmops.backends.cuda._runtime.tile_sizes import TILE_SIZES
from mmops.ops import batched_nms, nms
from tests.cuda.device import on_cuda
from tests.cuda.kernels import triton_ops


def small_panels(words):
    return mock.patch.dict(TILE_SIZES, nms_sweep=TILE_SIZES["nms_sweep"]._replace(rows=words))


@pytest.mark.parametrize(
    ("count", "words", "field", "config"),
    [
        (300, 2, 150, {}),
        (256, 1, 60, {"class_agnostic": True}),
        (193, 1, 400, {"max_num": 130}),
        (257, 2, 100, {"score_threshold": 0.4, "offset": 1}),
        (200, 1, 100, {"max_num": 5}),
    ],
)
@on_cuda
def test_drawn_boxes_match_the_reference(device, count, words, field, config):
    torch.manual_seed(count)
    corners = torch.rand(count, 2) * field
    boxes = torch.cat([corners, corners + torch.rand(count, 2) * 40 - 2], dim=1)
    scores, labels = (torch.rand(count) * 50).round() / 50, torch.randint(2, (count,))
    for value in (nan, inf, -inf, 1e30):
        boxes.view(-1)[torch.randint(4 * count, (2,))] = value
        scores[torch.randint(count, (1,))] = value
    config = {"iou_threshold": 0.2, **config}
    with small_panels(words):
        _, kept = batched_nms(boxes.to(device), scores.to(device), labels.to(device), config)
    with mmops.use_backend("reference"):
        assert kept.tolist() == batched_nms(boxes, scores, labels, config)[1].tolist()


@on_cuda
def test_a_chain_in_which_each_box_decides_the_next(device):
    """The lone first box puts a suppressed box first in each word, and a kept one last."""
    left = torch.arange(200.0, device=device)
    left[0] = -100
    boxes = torch.stack([left, left * 0, left + 4, left * 0 + 1], dim=1)
    with small_panels(2):
        assert nms(boxes, -left, 0.5)[1].tolist() == [0, *range(1, 200, 2)]


@pytest.mark.skipif(cuda.INTERPRETED, reason="TRITON_INTERPRET replaces the compiler")
def test_many_boxes_need_little_memory_and_no_new_kernel():
    from tests.cuda.compiler import variants_of_call

    def launched(count):
        return set(
            variants_of_call(triton_ops()["nms"], (torch.rand(count, 4), torch.rand(count), 0.5, 0, 0.0, -1))
        )

    compiled = launched(1)
    assert launched(16) == compiled
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        assert launched(100_000) == compiled
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert 2**21 < allocated < 2**24
