import itertools

import pytest
import torch

from mmops.ops import CornerPool

MODES = ["top", "bottom", "left", "right"]


def corner_pool_loop(x, mode):
    result = torch.empty_like(x)
    for y, column in itertools.product(range(x.shape[2]), range(x.shape[3])):
        seen = {
            "top": x[:, :, y:, column],
            "bottom": x[:, :, : y + 1, column],
            "left": x[:, :, y, column:],
            "right": x[:, :, y, : column + 1],
        }
        result[:, :, y, column] = seen[mode].amax(dim=2)
    return result


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_matches_a_loop_at_any_strides(mode, dtype):
    x = torch.randn(2, 7, 5, 3, generator=torch.Generator().manual_seed(0)).to(dtype).transpose(1, 3)
    assert torch.equal(CornerPool(mode.upper())(x), corner_pool_loop(x, mode))


@pytest.mark.parametrize("mode", MODES)
def test_gradient(mode):
    x = torch.randperm(24, dtype=torch.float64).view(1, 2, 3, 4).requires_grad_()
    assert torch.autograd.gradcheck(CornerPool(mode), x)


def test_nan_reaches_only_the_positions_that_see_it():
    x = torch.tensor([1.0, torch.nan, 3.0, 2.0]).view(1, 1, 1, 4)
    expected = torch.tensor([torch.nan, torch.nan, 3.0, 2.0])
    torch.testing.assert_close(CornerPool("left")(x).flatten(), expected, equal_nan=True)


def test_no_images():
    x = torch.zeros(0, 2, 3, 4, requires_grad=True)
    CornerPool("top")(x).sum().backward()
    assert x.grad.shape == x.shape


def test_errors_name_the_cause():
    with pytest.raises(ValueError, match=r"mode must be one of 'top'.*got 'up'"):
        CornerPool("up")
    with pytest.raises(ValueError, match=r"x must have shape \(N, C, H, W\), got \(3, 4\)"):
        CornerPool("top")(torch.zeros(3, 4))
