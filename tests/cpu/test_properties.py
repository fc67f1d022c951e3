"""Seeded random calls of the pooling and NMS kernels, with hostile values, against the reference."""

import math
import random

import pytest
import torch

import mmops
from mmops.ops import batched_nms, deform_roi_pool, roi_align, roi_pool
from mmops.testing import assert_close

HOSTILE = [math.nan, math.inf, -math.inf, 1e30, -1e30, 3e38, 1e7, 0.0, -1.0]


def spoil(tensor, draw, most):
    for _ in range(draw.randint(0, most)):
        tensor[tuple(draw.randrange(size) for size in tensor.shape)] = draw.choice(HOSTILE)
    return tensor


def on_each_backend(call):
    for backend in ("cpu", "reference"):
        with mmops.use_backend(backend):
            result = call()
        yield result


@pytest.mark.parametrize("seed", range(80))
def test_pooling(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    dtype = draw.choice([torch.float32, torch.float32, torch.float64])
    images, channels = draw.randint(1, 3), draw.choice([1, 3, 16, 17, 40, 64, 130, 232, 530])
    height, width = draw.choice([(1, 1), (2, 33), (13, 7), (40, 50)])
    input = torch.randn(images, channels, height, width, dtype=dtype)
    input = draw.choice(
        [input, input.contiguous(memory_format=torch.channels_last), input.mT.contiguous().mT]
    )
    count, scale = draw.choice([1, 2, 3, 6, 20 if channels < 64 else 4]), draw.choice([1.0, 0.25, 0.3, 8.0])
    centres = (torch.rand(count, 2, dtype=dtype) * 1.4 - 0.2) * torch.tensor([width, height])
    sides = (torch.rand(count, 2, dtype=dtype) - 0.1) * draw.choice([2, 12, 70])
    corners = spoil(torch.cat([centres - sides / 2, centres + sides / 2], dim=1) / scale, draw, 2)
    rois = torch.cat([torch.randint(images, (count, 1)), corners], dim=1)
    size, ratio = (draw.randint(1, 10), draw.randint(1, 10)), draw.choice([0, 0, 1, 3])
    offset = spoil(torch.randn(count, 2, *size, dtype=dtype) * 3, draw, 2).requires_grad_()
    aligned, upstream = draw.random() < 0.5, torch.randn(count, channels, *size, dtype=dtype)
    # The largest of samples that differ by a rounding is ambiguous, and with it the gradient.
    exact = [input.requires_grad_()] if dtype == torch.float64 and min(height, width) > 2 else []
    forward, inputs = [
        (lambda: roi_align(input, rois, size, scale, ratio, "avg", aligned), [input.requires_grad_()]),
        (lambda: roi_align(input, rois, size, scale, ratio, "max", aligned), exact),
        (lambda: deform_roi_pool(input, rois, offset, size, scale, ratio, 0.2), [input, offset]),
        (lambda: roi_pool(input, rois, size, scale), [input]),
    ][seed % 4]
    actual, expected = on_each_backend(forward)
    assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    if inputs:
        assert_close(*(torch.autograd.grad(each, inputs, upstream) for each in (actual, expected)))


@pytest.mark.parametrize("seed", range(60))
def test_nms(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    count, dtype = draw.choice([1, 17, 150, 900]), draw.choice([torch.float32, torch.float64, torch.bfloat16])
    field = torch.tensor([draw.choice([0, 30, 600]), draw.choice([30, 600])])
    centres = torch.rand(count, 2) * field + draw.choice([0, -300, 1e6])
    sides = draw.choice([3, 40, 900]) ** torch.rand(count, 2) * 4 - 5
    boxes = torch.cat([centres - sides / 2, centres + sides / 2], dim=1) * draw.choice([1, 1, 1e-3])
    boxes = spoil(boxes, draw, draw.choice([0, 9])).to(dtype)
    scores = spoil(torch.randn(count).round(decimals=draw.choice([1, 6])), draw, 3).to(dtype)
    labels = torch.randint(draw.choice([1, 1, 3, 200]), (count,)) * draw.choice([1, -(2**45)])
    config = {
        "iou_threshold": draw.choice([0, 0.02, 0.1, 0.3, 0.5, 0.7]),
        "offset": draw.randint(0, 1),
        "score_threshold": draw.choice([0, 0, 0.1]),
        "max_num": draw.choice([-1, -1, 10]),
    }
    assert_close(*on_each_backend(lambda: batched_nms(boxes, scores, labels, config)))
