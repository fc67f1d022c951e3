import itertools

import pytest
import torch

from mmops.ops import PSAMask


def psa_mask_loop(input, psa_type, mask_height, mask_width):
    images, _, height, width = input.shape
    result = input.new_zeros(images, height * width, height, width)
    for y, x, i, j in itertools.product(*map(range, (height, width, mask_height, mask_width))):
        row, column = y + i - (mask_height - 1) // 2, x + j - (mask_width - 1) // 2
        if 0 <= row < height and 0 <= column < width:
            target = (row * width + column, y, x) if psa_type == "collect" else (y * width + x, row, column)
            result[:, target[0], target[1], target[2]] = input[:, i * mask_width + j, y, x]
    return result


@pytest.mark.parametrize("psa_type", ["collect", "distribute"])
@pytest.mark.parametrize("mask_size", [(1, 1), (3, 3), (4, 2), (5, 7), (8, 9)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_matches_a_loop(psa_type, mask_size, dtype):
    torch.manual_seed(0)
    input = torch.randn(2, 4, 3, mask_size[0] * mask_size[1]).to(dtype).transpose(1, 3).requires_grad_()
    actual, expected = PSAMask(psa_type, mask_size)(input), psa_mask_loop(input, psa_type, *mask_size)
    assert torch.equal(actual, expected)
    assert actual.is_contiguous()
    grad = torch.randn_like(expected)
    assert torch.equal(*(torch.autograd.grad(result, input, grad)[0] for result in (actual, expected)))


def test_the_default_mask_covers_the_map():
    input = torch.randn(1, 35, 3, 4)
    assert torch.equal(PSAMask("Collect")(input), psa_mask_loop(input, "collect", 5, 7))


def test_nan_does_not_leak_beyond_the_mask():
    result = PSAMask("collect", 1)(torch.full((1, 1, 2, 2), torch.nan))
    assert torch.equal(result.nan_to_num(1).view(4, 4), torch.eye(4))


def test_no_images():
    assert PSAMask("distribute", 3)(torch.zeros(0, 9, 2, 4)).shape == (0, 8, 2, 4)


def test_errors_name_the_cause():
    with pytest.raises(ValueError, match="psa_type must be one of 'collect', 'distribute', got 'both'"):
        PSAMask("both")
    with pytest.raises(ValueError, match=r"input must have shape \(N, 9, H, W\), got \(1, 8, 2, 2\)"):
        PSAMask("collect", 3)(torch.zeros(1, 8, 2, 2))
