import itertools

import pytest
import torch

from mmops.ops import active_rotated_filter
from mmops.testing import assert_close


def permutations(shape, copies):
    entries = torch.Size(shape).numel()
    return torch.stack([torch.randperm(entries) + 1 for _ in range(copies)], 1).view(*shape, copies)


@pytest.mark.parametrize("index_dtype", [torch.uint8, torch.int32, torch.int64])
def test_against_a_loop(device, index_dtype):
    filters, indices = torch.randn(3, 2, 2, 3, 3).transpose(0, 1), permutations((2, 3, 3), 4)
    expected = torch.empty(2, 4, 3, 18)
    for entry, copy in itertools.product(range(18), range(4)):
        expected[:, copy, :, indices.view(18, 4)[entry, copy] - 1] = filters.flatten(2)[:, :, entry]
    actual = active_rotated_filter(filters.to(device), indices.to(device, index_dtype))
    assert_close(actual, expected.view(8, 6, 3, 3), rtol=0, atol=0)


def test_the_gradient_of_a_sum_counts_the_copies():
    filters = torch.randn(2, 3, 1, 3, 3, requires_grad=True)
    active_rotated_filter(filters, permutations((1, 3, 3), 8)).sum().backward()
    assert filters.grad.unique().tolist() == [8]


def test_no_filters():
    assert active_rotated_filter(torch.ones(0, 3, 1, 1, 1), permutations((1, 1, 1), 2)).shape == (0, 3, 1, 1)


def test_indices_that_are_no_permutation():
    filters, indices = torch.ones(1, 1, 1, 1, 2), torch.tensor([[[[1, 2], [2, 3]]]])
    with pytest.raises(ValueError, match=r"copy 1 must be a permutation of 1 to 2, got \[2, 3\]"):
        active_rotated_filter(filters, indices)
    compiled = torch.compile(active_rotated_filter, backend="eager", fullgraph=True)
    assert compiled(filters, indices).isnan().flatten().tolist() == [False, False, True, True]
