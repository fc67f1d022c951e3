import itertools
import math

import pytest
import torch

from mmops.ops import RiRoIAlignRotated, riroi_align_rotated, roi_align_rotated
from mmops.testing import assert_close


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("clockwise", [False, True])
def test_against_a_loop(memory_format, clockwise):
    maps = torch.randn(2, 6, 7, 8).contiguous(memory_format=memory_format)
    rois = torch.tensor([[n % 2, 4, 3, 5, 2, angle] for n, angle in enumerate([0, 0.7, -0.4, 5.5, -14])])
    pooled = roi_align_rotated(maps, rois, 2, 1.0, 0, False, clockwise).unflatten(1, (2, 3))
    expected = torch.empty_like(pooled)
    for roi, channel in itertools.product(range(5), range(3)):
        whole, part = divmod(rois[roi, 5].item() * 3 / math.tau, 1)
        first, second = (pooled[roi, :, int(channel - whole + step) % 3] for step in (0, 1))
        expected[roi, :, channel] = (1 - part) * first + part * second
    actual = RiRoIAlignRotated(2, 1.0, 0, 3, clockwise)(maps, rois)
    assert actual.is_contiguous(memory_format=memory_format)
    assert_close(actual, expected.flatten(1, 2))


def test_gradcheck():
    maps, rois = (
        torch.randn(1, 4, 3, 3).double().requires_grad_(),
        torch.tensor([[0, 1, 1, 2, 2, 2.1]]).double(),
    )
    assert torch.autograd.gradcheck(lambda maps: riroi_align_rotated(maps, rois, 1, 1.0, 2, 4), maps)


def test_no_rois_and_an_angle_that_is_not_finite():
    maps, rois = torch.ones(1, 8, 4, 4), torch.tensor([[0, 2, 2, 1, 1, angle] for angle in (math.inf, 1e30)])
    assert riroi_align_rotated(maps, rois[:0], 2, 1.0).shape == (0, 8, 2, 2)
    assert_close(riroi_align_rotated(maps, rois, 1, 1.0)[:, 3].flatten(), torch.tensor([math.nan, 1]))


def test_channels_that_are_no_whole_number_of_runs():
    with pytest.raises(ValueError, match="must divide the 6 channels, got 8"):
        riroi_align_rotated(torch.ones(1, 6, 4, 4), torch.zeros(1, 6), 2, 1.0)
