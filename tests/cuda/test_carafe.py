"""The Triton CARAFE, across tiles of pixels, channels, taps and subpixels."""

import pytest
import torch
from torch.nn import functional

from mmops.ops import carafe
from mmops.testing import assert_close
from tests.cuda.device import on_cuda


def unfolded(features, masks, size, groups, scale):
    images, _, height, width = features.shape
    windows = functional.unfold(features, size, padding=size // 2).view(images, -1, height, width)
    windows = functional.interpolate(windows, scale_factor=scale).unflatten(1, (groups, -1, size**2))
    return (windows * masks.unflatten(1, (groups, 1, size**2))).sum(3).flatten(1, 2)


@pytest.mark.parametrize(
    ("shape", "options", "memory_format"),
    [
        ((2, 20, 9, 15), (5, 1, 2), torch.contiguous_format),
        ((2, 160, 5, 7), (3, 2, 3), torch.channels_last),
    ],
)
@on_cuda
def test_equals_unfolded_windows(device, shape, options, memory_format):
    torch.manual_seed(0)
    (images, _, height, width), (size, groups, scale) = shape, options
    features = torch.randn(shape, device=device).contiguous(memory_format=memory_format).requires_grad_()
    masks = torch.randn(
        images, groups * size**2, height * scale, width * scale, device=device
    ).requires_grad_()
    actual, expected = carafe(features, masks, *options), unfolded(features, masks, *options)
    assert actual.is_contiguous(memory_format=memory_format)
    assert_close(actual, expected)
    upstream = torch.randn_like(actual)
    assert_close(*(torch.autograd.grad(each, (features, masks), upstream) for each in (actual, expected)))
