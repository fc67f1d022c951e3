"""The sparse products at the edges of their vectors, tiles and runs, against a sum over the taps."""

import pytest
import torch

from mmops.ops.sparse_conv import sparse_convolution

# With AVX-512, the first has a kernel of its own.
CHANNELS = pytest.mark.parametrize("channels", [(16, 16), (5, 32)], ids=str)


def tables(taps, in_rows, out_rows, share):
    sources, targets = (torch.full((taps, rows), -1, dtype=torch.int32) for rows in (out_rows, in_rows))
    count = round(share * min(in_rows, out_rows))
    for tap in range(taps):
        inputs, outputs = (torch.randperm(rows, dtype=torch.int32)[:count] for rows in (in_rows, out_rows))
        sources[tap, outputs], targets[tap, inputs] = inputs, outputs
    return sources, targets


def whole_numbers(*shape):
    """Their sums are exact in any order."""
    return torch.randint(-4, 5, shape).float()


def by_taps(features, weight, sources):
    padded = torch.nn.functional.pad(features, (0, 0, 0, 1))
    return sum(padded[rows] @ matrix for rows, matrix in zip(sources.long(), weight, strict=True))


@CHANNELS
@pytest.mark.parametrize("share", [0.1, 1])
@pytest.mark.parametrize(
    ("taps", "in_rows", "out_rows"),
    [(1, 1, 1), (3, 0, 9), (3, 9, 0), (27, 15, 17), (2, 16, 32), (3, 1024, 1023), (2, 1025, 2048),
     (2, 26_000, 30_001), (344, 20, 20)],
)  # fmt: skip
def test_results_and_each_gradient_are_exact(channels, share, taps, in_rows, out_rows):
    torch.manual_seed(0)
    links, upstream = tables(taps, in_rows, out_rows, share), whole_numbers(out_rows, channels[1])
    features, weight = whole_numbers(in_rows, channels[0]), whole_numbers(taps, *channels)
    for wanted in ([features, weight], [features], [weight]):
        for each in (features, weight):
            each.requires_grad_(any(each is leaf for leaf in wanted))
        outputs = sparse_convolution(features, weight, *links), by_taps(features, weight, links[0])
        ours, expected = ([each, *torch.autograd.grad(each, wanted, upstream)] for each in outputs)
        torch.testing.assert_close(ours, expected, rtol=0, atol=0)


@CHANNELS
def test_an_entry_past_the_last_row_spoils_only_its_own(channels):
    torch.manual_seed(0)
    sources, targets = tables(3, 50, 40, 0.3)
    features, weight = whole_numbers(50, channels[0]), whole_numbers(3, *channels)
    leaves, upstream = [features.requires_grad_(), weight.requires_grad_()], whole_numbers(40, channels[1])
    output = by_taps(features, weight, sources)
    expected = [output.detach().clone(), *torch.autograd.grad(output, leaves, upstream)]
    for table, linked_rows, result in ((sources, 50, expected[0]), (targets, 40, expected[1])):
        rows = (table[1] < 0).nonzero()[[0, -1], 0]
        table[1, rows], result[rows] = torch.tensor([linked_rows, 2**31 - 1], dtype=torch.int32), torch.nan
    output = sparse_convolution(features, weight, sources, targets)
    ours = [output, *torch.autograd.grad(output, leaves, upstream)]
    torch.testing.assert_close(ours, expected, rtol=0, atol=0, equal_nan=True)
