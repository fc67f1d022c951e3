import itertools

import pytest
import torch
from torch import nn

from mmops.ops import CARAFE, CARAFENaive, CARAFEPack, carafe, carafe_naive
from mmops.testing import assert_close

pytestmark = pytest.mark.usefixtures("host_backend")


def loop(features, masks, window, groups, scale):
    images, channels, height, width = features.shape
    result = torch.zeros(images, channels, height * scale, width * scale)
    for c, y, x, i, j in itertools.product(*map(range, (*result.shape[1:], window, window))):
        row, column = y // scale + i - window // 2, x // scale + j - window // 2
        if 0 <= row < height and 0 <= column < width:
            tap = (c // (channels // groups) * window + i) * window + j
            result[:, c, y, x] += masks[:, tap, y, x] * features[:, c, row, column]
    return result


def test_every_name_is_the_loop():
    tensors, options = (torch.randn(2, 4, 3, 4), torch.rand(2, 18, 6, 8)), (3, 2, 2)
    results = [function(*tensors, *options) for function in (carafe, carafe_naive)]
    results += [module(*options)(*tensors) for module in (CARAFE, CARAFENaive)]
    assert_close(results, [loop(*tensors, *options)] * 4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_features_give_the_float32_result_rounded_once(dtype):
    features, masks = torch.randn(1, 3, 4, 5).to(dtype), torch.rand(1, 25, 8, 10)
    assert torch.equal(carafe(features, masks, 5, 1, 2), carafe(features.float(), masks, 5, 1, 2).to(dtype))


def test_a_pack_that_predicts_nothing_averages_the_window():
    layer, x = CARAFEPack(4, 3, up_kernel=3, up_group=2, encoder_dilation=2), torch.randn(2, 4, 5, 6)
    nn.init.zeros_(layer.content_encoder.weight)
    assert_close(layer(x), nn.functional.interpolate(nn.functional.avg_pool2d(x, 3, 1, 1), scale_factor=3))


def test_a_pack_lays_out_its_logits_by_group_then_tap_then_output_pixel():
    layer, x = CARAFEPack(2, 2, up_kernel=3, up_group=2), torch.randn(1, 2, 3, 4)
    with torch.no_grad():
        logits = layer.content_encoder.bias.view(2, 9, 2, 2)
        logits[1, 5, 0, 1] = 50  # Group 1, the tap to the right, the upper right pixel.
    assert_close(layer(x)[0, 1, 0::2, 1::2], nn.functional.pad(x[0, 1, :, 1:], (0, 1)))


def test_with_no_rois_every_parameter_of_a_pack_gets_a_zero_gradient():
    layer = CARAFEPack(4, 2)
    result = layer(torch.empty(0, 4, 7, 7))
    result.sum().backward()
    assert result.shape == (0, 4, 14, 14)
    assert {name: bool(each.grad.any()) for name, each in layer.named_parameters()} == {
        f"{conv}.{key}": False
        for conv in ("channel_compressor", "content_encoder")
        for key in ("weight", "bias")
    }


def test_an_even_window_is_refused():
    with pytest.raises(ValueError, match="up_kernel must be odd, got 4"):
        CARAFEPack(4, 2, up_kernel=4)
