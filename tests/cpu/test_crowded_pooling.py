"""Seeded random calls with RoIs enough to be pooled in slabs or strips, against one RoI at a time."""

import random
from unittest import mock

import pytest
import torch

from mmops.backends.cpu._pooling import launch, upright_forward
from mmops.backends.cpu._simd import streaming
from mmops.ops import deform_roi_pool, roi_align
from mmops.testing import assert_close
from tests.cpu.test_properties import spoil


@pytest.mark.parametrize("seed", range(60))
def test_the_same_bits_as_each_roi_alone(seed, monkeypatch):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    images, channels, count = draw.randint(1, 3), draw.choice([64, 70, 128, 210]), draw.choice([32, 90])
    height, width = draw.choice([(1, 1), (2, 33), (13, 7), (60, 41)])
    memory_format = (torch.contiguous_format, torch.channels_last)[seed % 2]
    input = torch.randn(images, channels, height, width, dtype=draw.choice([torch.float32, torch.bfloat16]))
    input, scale = input.to(memory_format=memory_format), draw.choice([1.0, 0.3, 8.0])
    centres = (torch.rand(count, 2) * draw.choice([0.4, 1.4]) + draw.choice([-0.2, 0.5])) * torch.tensor(
        [width, height]
    )
    sides = (torch.rand(count, 2) - 0.3) * draw.choice([4, 30])
    corners = spoil(torch.cat([centres - sides / 2, centres + sides / 2], dim=1) / scale, draw, 4)
    rois = torch.cat([torch.randint(images, (count, 1)), corners], dim=1)
    size, ratio = (draw.randint(1, 8), draw.randint(1, 8)), draw.choice([0, 0, 1, 3])
    offset, aligned = spoil(torch.randn(count, 2, *size) * 3, draw, 4), draw.random() < 0.5

    def pool(rows):
        if seed % 4 < 2:
            return roi_align(input, rois[rows], size, scale, ratio, "avg", aligned)
        return deform_roi_pool(input, rois[rows], offset[rows], size, scale, ratio)

    expected = torch.cat([pool(slice(row, row + 1)) for row in range(count)])
    # What only large calls do: stream the result, list taps in parts, and cut an image's RoIs into runs.
    threads = draw.choice([1, 2, 13, 200])
    monkeypatch.setattr(launch, "threads_for", lambda *_: threads)
    monkeypatch.setattr(streaming, "_LEAST_BYTES", draw.choice([0, 1 << 40]))
    monkeypatch.setattr(upright_forward, "_TAPS_AT_ONCE", draw.choice([500, 1 << 40]))
    monkeypatch.setattr(upright_forward, "_COVER_FOR_SLABS", 0)
    monkeypatch.setattr(upright_forward, "_COVER_FOR_STRIPS", 0)
    with mock.patch.object(launch, "pool_into", side_effect=AssertionError("pooled one at a time")):
        assert_close(pool(slice(None)), expected, rtol=0, atol=0)
