import itertools
import random

import pytest
import torch

from mmops.ops import Correlation
from mmops.testing import assert_close


def looped(first, second, size, reach, stride, padding, dilation, steps):
    def pixel(maps, y, x):
        inside = 0 <= y < maps.shape[2] and 0 <= x < maps.shape[3]
        return maps[:, :, y, x] if inside else maps.new_zeros(maps.shape[:2])

    h, w = (
        (first.shape[2 + a] + 2 * padding[a] - dilation[a] * (size[a] - 1) - 1) // stride[a] + 1
        for a in (0, 1)
    )
    result = first.new_zeros(len(first), 2 * reach + 1, 2 * reach + 1, h, w)
    for i, j, row, column, u, v in itertools.product(*map(range, (*result.shape[1:], *size))):
        y, x = (
            row * stride[0] - padding[0] + u * dilation[0],
            column * stride[1] - padding[1] + v * dilation[1],
        )
        moved = pixel(second, y + (i - reach) * steps[0], x + (j - reach) * steps[1])
        result[:, i, j, row, column] += (pixel(first, y, x) * moved).sum(1)
    return result


@pytest.mark.parametrize("seed", range(10))
def test_against_a_loop(host_backend, seed):
    draw = random.Random(seed).randint
    size, stride, padding, dilation, steps = ((draw(low, 2), draw(low, 2)) for low in (1, 1, 0, 1, 1))
    maps, options = torch.randn(2, 2, 5, 3, 4), (size, draw(0, 1), stride, padding, dilation, steps)
    assert_close(Correlation(*options)(*maps), looped(*maps, *options))


def test_gradcheck_in_float64(host_backend):
    maps = [torch.randn(1, 2, 4, 5, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    assert torch.autograd.gradcheck(Correlation(3, 1, 2, 1), maps, fast_mode=True)


def test_a_window_larger_than_the_map():
    with pytest.raises(ValueError, match=r"size \(2, 9\) with padding \(0, 0\) must be no smaller"):
        Correlation(3)(*torch.ones(2, 1, 1, 2, 9))
