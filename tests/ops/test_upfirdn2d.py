import itertools
import random

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import mmops
from mmops.ops import filter2d, filtered_lrelu, upfirdn2d, upsample2d
from mmops.ops.upfirdn2d import downsample2d
from mmops.testing import assert_close


def looped(input, filter, up, down, padding):
    """Send each pixel through each tap to the output that it lands on."""
    (height, width), (taps_y, taps_x) = input.shape[2:], filter.shape
    rows = (height * up[1] + padding[2] + padding[3] - taps_y) // down[1] + 1
    columns = (width * up[0] + padding[0] + padding[1] - taps_x) // down[0] + 1
    result = input.new_zeros(*input.shape[:2], rows, columns) + 0 * input.sum()
    for y, x, i, j in itertools.product(*map(range, (height, width, taps_y, taps_x))):
        row, off_y = divmod(y * up[1] + padding[2] + i - taps_y + 1, down[1])
        column, off_x = divmod(x * up[0] + padding[0] + j - taps_x + 1, down[0])
        if not off_y and not off_x and 0 <= row < rows and 0 <= column < columns:
            result[..., row, column] += input[..., y, x] * filter[i, j]
    return result


@pytest.mark.parametrize("seed", range(25))
def test_against_a_loop(host_backend, seed):
    draw = random.Random(seed).randint
    input, filter = (
        torch.randn(1, 2, draw(6, 7), draw(8, 21), requires_grad=True),
        torch.randn(draw(1, 2), draw(1, 4)),
    )
    options = (draw(1, 4), draw(1, 4)), (draw(1, 4), draw(1, 4)), [draw(-2, 5) for _ in range(4)]
    actual, expected = upfirdn2d(input, filter, *options), looped(input, filter, *options)
    upstream = torch.randn_like(expected)
    assert_close(actual, expected)
    assert_close(*[torch.autograd.grad(each, input, upstream) for each in (actual, expected)])


@pytest.mark.parametrize("up", [1, 2, 3])
@pytest.mark.parametrize("width", [128, 131])
def test_a_result_of_many_megabytes(up, width):
    """The CPU writes it past the caches, where a row is whole cache lines."""
    input, filter = torch.randn(2, 144 // up**2, 128, width), torch.randn(3, 3)
    with mmops.use_backend("reference"):
        expected = upfirdn2d(input, filter, up, padding=1)
    assert_close(upfirdn2d(input, filter, up, padding=1), expected)


def test_a_long_filter_along_both_axes_is_its_outer_product():
    input, taps, options = torch.randn(1, 2, 9, 8), torch.randn(12), ((2, 3), (1, 2), (5, 4, 3, 2), False, 3)
    assert_close(upfirdn2d(input, taps, *options), upfirdn2d(input, taps.outer(taps), *options))


@pytest.mark.parametrize("taps", [[1, 3, 3, 1], [1, 2, 1], [1, 1]])
def test_the_wrappers_keep_the_level_and_scale_the_size(taps):
    ones, filter = torch.ones(1, 1, 12, 16), torch.tensor(taps) / sum(taps)
    for function, size in [(filter2d, (12, 16)), (upsample2d, (24, 32)), (downsample2d, (6, 8))]:
        result = function(ones, filter)
        assert result.shape[2:] == size and result[..., 2:-2, 2:-2].unique().tolist() == [1]


def test_filtered_lrelu_is_its_steps():
    input, bias, (first, second) = torch.randn(2, 2, 4, 4), torch.randn(2), torch.randn(2, 2, 3)
    enlarged = 4 * looped(input + bias[:, None, None], first, (2, 2), (1, 1), [1] * 4)
    expected = looped((enlarged.maximum(enlarged / 10) * 3).clamp(-5, 5), second, (1, 1), (2, 2), [0] * 4)
    assert_close(filtered_lrelu(input, first, second, bias, 2, 2, 1, 3, 0.1, 5), expected)


def test_first_and_second_derivatives(host_backend):
    input, bias = (
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(1, 2, 3, 3), (2,)]
    )
    taps = torch.randn(3, dtype=torch.float64)

    def function(input, bias):
        return filtered_lrelu(input, taps, taps, bias, 2, 2, 2).square()

    assert gradcheck(function, (input, bias)) and gradgradcheck(function, (input, bias), fast_mode=True)
