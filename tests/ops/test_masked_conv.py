import math

import pytest
import torch

from mmops.ops import MaskedConv2d, masked_conv2d
from mmops.testing import assert_close


@pytest.mark.parametrize("share", [0, 0.05, 0.6])
@pytest.mark.parametrize("kernel", [1, 3])
def test_it_is_the_window_products_where_the_mask_is_set(share, kernel):
    layer, x = MaskedConv2d(3, 4, kernel, padding=kernel // 2), torch.randn(2, 3, 9, 11)
    mask = torch.rand(2, 9, 11) < share
    expected, padded = torch.zeros(2, 4, 9, 11), torch.nn.functional.pad(x, [kernel // 2] * 4)
    for n, row, column in mask.nonzero().tolist():
        window = padded[n, :, row : row + kernel, column : column + kernel]
        expected[n, :, row, column] = (layer.weight * window).sum((1, 2, 3)) + layer.bias
    assert_close(layer(x, mask), expected)
    assert_close(masked_conv2d(x, mask.float() - 0.5, layer.weight, layer.bias, kernel // 2), expected)


@pytest.mark.parametrize("options", [{"stride": 2}, {"dilation": (1, 2)}, {"groups": 2, "bias": False}])
@pytest.mark.parametrize("share", [0.05, 0.6])
def test_the_options_of_conv2d_hold_with_a_mask_and_so_do_gradients(options, share):
    layer, x = MaskedConv2d(4, 6, 3, padding=(1, 2), **options), torch.randn(2, 4, 19, 21, requires_grad=True)
    dense = layer(x)
    mask = torch.rand_like(dense[:, 0]) < share
    leaves, upstream = [x, *layer.parameters()], torch.randn_like(dense)
    results = (layer(x, mask), dense * mask[:, None])
    assert_close(*([each, *torch.autograd.grad(each, leaves, upstream)] for each in results))


def test_a_nan_that_only_masked_positions_see_is_gone():
    x, mask = torch.ones(1, 1, 1, 2), torch.tensor([[[0, 1]]])
    x[..., 0] = math.nan
    assert masked_conv2d(x, mask, torch.ones(1, 1, 1, 1), None).flatten().tolist() == [0, 1]


def test_the_mask_of_one_image_is_not_applied_to_another():
    with pytest.raises(ValueError, match=r"mask must have shape \(2, 5, 6\), got \(1, 5, 6\)"):
        MaskedConv2d(3, 4, 1)(torch.randn(2, 3, 5, 6), torch.ones(1, 5, 6))


def test_no_images():
    assert MaskedConv2d(3, 4, 1)(torch.empty(0, 3, 5, 6), torch.empty(0, 5, 6)).shape == (0, 4, 5, 6)
