"""Random calls of the sparse, StyleGAN, text and motion kernels, against the reference."""

import functools
import math

import pytest
import torch
from hypothesis import assume
from hypothesis import strategies as st

from mmops import ops
from mmops.backends.cpu._simd import streaming
from mmops.ops._flood import flood_labels
from mmops.ops.correlation import correlation
from mmops.ops.sparse_conv import sparse_convolution
from mmops.ops.sparse_pool import sparse_max_pool
from mmops.ops.sparse_rulebook import sparse_rulebook
from tests.cpu.random_calls import CHANNELS, DTYPES, assert_as_reference, for_all, spoil

SIDES = st.integers(1, 20) | st.sampled_from([32, 49])
MAPS = st.tuples(st.integers(1, 3), st.integers(1, 8), SIDES, SIDES)
# Of an axis: the grid's size, then the kernel's size, stride, padding and dilation.
AXES = st.tuples(
    st.integers(9, 30) | st.just(2**17),
    st.integers(1, 3),
    st.integers(1, 3),
    st.integers(0, 2),
    st.integers(1, 3),
)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def sites_at_the_far_corner(count, batch, shape):
    near = [torch.randint(max(size - 24, 0), size, (count,)) for size in shape]
    return torch.stack([torch.randint(batch, (count,)), *near], 1).unique(dim=0).int()


@for_all(
    60,
    axes=st.lists(AXES, min_size=1, max_size=3),
    kind=st.sampled_from(["regular", "submanifold", "transposed"]),
    count=st.integers(1, 40) | st.sampled_from([300, 3000]),
    batch=st.integers(1, 3),
    is_sorted=st.booleans(),
)
def test_sparse_rulebook(seed, axes, kind, count, batch, is_sorted):
    torch.manual_seed(seed)
    shape, *options = zip(*axes, strict=True)
    sites = sites_at_the_far_corner(count, batch, shape)
    sites = sites if is_sorted else sites[torch.randperm(len(sites))]
    assume(math.prod(shape) * math.prod(options[1]) < 2**54)
    assert_as_reference(lambda: sparse_rulebook(sites, batch, shape, *options, kind=kind))


@for_all(
    channels=st.tuples(CHANNELS, CHANNELS),
    count=st.integers(1, 40) | st.sampled_from([300, 2000]),
    kind=st.sampled_from(["regular", "submanifold"]),
    dtype=DTYPES,
)
def test_applying_a_rulebook(seed, channels, count, kind, dtype):
    torch.manual_seed(seed)
    sites = sites_at_the_far_corner(count, 2, [30, 30])
    links = sparse_rulebook(sites[torch.randperm(len(sites))], 2, [30, 30], 3, 2, 1, kind=kind)[1:]
    features, weight = (
        torch.randn(len(sites), channels[0], dtype=dtype),
        torch.randn(9, *channels, dtype=dtype),
    )
    tied = features.round()
    assert_as_reference(lambda: sparse_convolution(features, weight, *links), features, weight)
    assert_as_reference(lambda: sparse_max_pool(tied, *links), tied)
    spoilt = spoil(features.detach().clone(), 3).clamp(-1e3, 1e3)
    assert_as_reference(lambda: sparse_max_pool(spoilt, *links))


@for_all(40, shape=MAPS, reach=st.integers(0, 4), steps=pairs(1, 3), dtype=DTYPES, has_nan=st.booleans())
def test_correlation(seed, shape, reach, steps, dtype, has_nan):
    torch.manual_seed(seed)
    maps = torch.randn(2, *shape, dtype=dtype)
    maps.view(-1)[torch.randint(maps.numel(), (2 * has_nan,))] = math.nan
    first, second = maps
    assert_as_reference(lambda: correlation(first, second, reach, steps), first, second)


@pytest.mark.parametrize("count", [2, 5])
def test_threads_cut_correlation_into_bands(threads, count):
    threads(count)
    first, second = torch.randn(2, 1, 40, 61, 35)
    assert_as_reference(lambda: correlation(first, second, 2, (3, 1)), first, second)


@for_all(
    40,
    shape=MAPS,
    taps=pairs(1, 6) | st.tuples(st.integers(1, 12)),
    up=pairs(1, 4),
    down=pairs(1, 4),
    padding=st.tuples(*[st.integers(-2, 7)] * 4),
    dtype=DTYPES,
)
def test_upfirdn2d(seed, shape, taps, up, down, padding, dtype):
    torch.manual_seed(seed)
    assume(shape[3] * up[0] + sum(padding[:2]) >= taps[-1] and shape[2] * up[1] + sum(padding[2:]) >= taps[0])
    maps, filter = torch.randn(shape, dtype=dtype), torch.randn(taps)
    assert_as_reference(lambda: ops.upfirdn2d(maps, filter, up, down, padding, gain=1.5), maps)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32", "float64"])
@pytest.mark.parametrize("width", [208, 127, 16])
@pytest.mark.parametrize(("up", "down"), [(1, 1), (2, 1), (1, 2), (2, 3), (3, 1)])
@pytest.mark.parametrize("streams_from", [0, 1 << 40], ids=["streamed", "cached"])
def test_upfirdn2d_of_long_rows(monkeypatch, streams_from, up, down, width, dtype):
    torch.manual_seed(0)
    monkeypatch.setattr(streaming, "_LEAST_BYTES", streams_from)
    maps, filter = torch.randn(1, 2, 5, width, dtype=dtype), torch.randn(4, 4)
    for padding in ([2, 1, 2, 1], [1, 1, 1, 1]):
        assert_as_reference(functools.partial(ops.upfirdn2d, maps, filter, up, down, padding), maps)


@for_all(
    shape=st.tuples(SIDES, SIDES), depth=st.integers(1, 4), rows=st.integers(1, 5), radius=st.integers(0, 4)
)
def test_flooding_text_regions(seed, shape, depth, rows, radius):
    torch.manual_seed(seed)
    labels, seeds = torch.randint(-3, 5, shape) * (torch.rand(shape) < 0.2), torch.randint(3, shape)
    embedding, centres = (spoil(torch.randint(3, (*each, depth)).float(), 1) for each in (shape, [rows]))
    assert_as_reference(lambda: flood_labels(labels, seeds))
    assert_as_reference(lambda: flood_labels(labels, seeds, embedding, centres, radius))
