"""What the property tests share. Hypothesis draws sizes and options, which shrink, and a seed the values."""

import math

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import mmops
from mmops.testing import assert_close

DTYPES = st.sampled_from([torch.float32, torch.float32, torch.float64])
CHANNELS = st.integers(1, 20) | st.sampled_from([32, 33, 70])
HOSTILE = [math.nan, math.inf, -math.inf, 3e38, -1e30, -0.0]


def for_all(examples=30, **strategies):
    """Run a test on the same examples every time. It gets a seed for torch, too."""
    same = settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: same(given(seed=st.integers(0, 9999), **strategies)(test))


def spoil(tensor, count):
    if tensor.numel():
        values = tensor.new_tensor(HOSTILE)[torch.randint(len(HOSTILE), (count,))]
        tensor.view(-1)[torch.randint(tensor.numel(), (count,))] = values
    return tensor


def assert_as_reference(call, *leaves):
    """Compare `cpu` with `reference`, and the gradients of the first result for any leaves."""
    results = []
    for leaf in leaves:
        leaf.requires_grad_()
    for backend in ("cpu", "reference"):
        with mmops.use_backend(backend):
            results.append(call())
    assert_close(*results)
    if leaves:
        firsts = [each[0] if isinstance(each, tuple) else each for each in results]
        upstream = torch.randn_like(firsts[0])
        assert_close(*(torch.autograd.grad(each, leaves, upstream) for each in firsts))
