"""What must hold for each op that has tensors, on each backend, drawn from the op's own samples."""

import math
import random

import pytest
import torch
from torch.autograd import forward_ad

import mmops
from mmops._core import registry
from mmops._core.dispatch import choose
from mmops.testing import assert_close, calls
from mmops.testing.sample import Make, inputs_of
from tests.cuda.device import on_cuda
from tests.cuda.kernels import triton_ops

OPS = {name: op for name in mmops.list_ops() if (op := registry.get_op(name)).tensors}
DIFFERENTIABLE = [name for name, op in OPS.items() if op.differentiable]
WITH_COORDINATES = [name for name, op in OPS.items() if any(each.role == "coordinate" for each in op.tensors)]
HOSTILE = [math.nan, math.inf, -math.inf, 1e30, -1e30, 0.0, -1.0]
SEEDS = 20
# Beside an infinite weight, the order of the sums decides between an infinity and NaN.
WEIGHTED = ("modulated_deform_conv2d", "multi_scale_deform_attn")
STRIDES = [torch.clone, calls.channels_last, calls.reversed_strides, calls.with_gaps]


def dispatched(name, dtype=None):
    """Yield the arguments that each sample passes to a kernel."""
    op, inputs = OPS[name], inputs_of(name)
    for sample in inputs.build_samples(Make("cpu", dtype or inputs.dtypes[0])).values():
        try:
            args = op.normalise(*sample.args, **sample.kwargs)
        except ValueError:
            continue
        if not sample.host_raises and not op.is_trivial(args):
            yield list(args)


def leaves_of(name, args):
    return [args[at].requires_grad_() for at in OPS[name].differentiable if args[at] is not None]


def spoiled(name, draw):
    """Give a sample other strides, and its coordinates hostile values, swapped sides or no extent."""
    op = OPS[name]
    args = draw.choice(list(dispatched(name, draw.choice(inputs_of(name).dtypes))))
    for at, spec in enumerate(op.tensors):
        if args[at] is not None and spec.role == "coordinate":
            args[at] = args[at].clone(memory_format=torch.contiguous_format)
            rows = args[at].view(-1, args[at].shape[-1])
            rows = rows[:, 1:] if spec.name == "rois" else rows  # A wrong batch index raises.
            for _ in range(draw.randint(1, 3)):
                row, column = rows[draw.randrange(len(rows))], draw.randrange(rows.shape[1])
                other = (column + 2) % len(row)
                kind = draw.choice(["value", "value", "swapped", "equal"])
                if kind == "swapped":
                    row[[column, other]] = row[[other, column]]
                else:
                    row[column] = draw.choice(HOSTILE) if kind == "value" else row[other]
    if name == "soft_nms":
        args[1] = args[1].nan_to_num(math.inf, math.inf, -math.inf)  # As its function does.
    return [draw.choice(STRIDES)(each) if torch.is_tensor(each) else each for each in args]


def check_spoiled(name, backend, device, seed):
    args, op = spoiled(name, random.Random(seed)), OPS[name]
    moved = tuple(each.to(device) if torch.is_tensor(each) else each for each in args)
    with mmops.use_backend("reference"):
        expected = op(*args)
    if choose(op, moved, backend)[0] is None:
        return False
    with mmops.use_backend(backend):
        actual = op(*moved)
    if name in WEIGHTED:
        actual, expected = (each.nan_to_num(math.nan, math.nan, math.nan) for each in (actual, expected))
    assert_close(actual, expected, msg=lambda text: f"seed {seed}: {text}")
    return True


@pytest.mark.parametrize("name", WITH_COORDINATES)
def test_hostile_coordinates_on_the_cpu(name):
    assert all(check_spoiled(name, "cpu", "cpu", seed) for seed in range(SEEDS))


@pytest.mark.parametrize("name", [each for each in WITH_COORDINATES if each in triton_ops()])
@on_cuda
def test_hostile_coordinates_on_cuda(device, name):
    assert sum(check_spoiled(name, "cuda", device, seed) for seed in range(SEEDS // 4)) > 0


@pytest.mark.parametrize("name", OPS)
def test_inference_mode(host_backend, name):
    expected = OPS[name](*next(dispatched(name)))
    with torch.inference_mode():
        assert_close(OPS[name](*next(dispatched(name))), expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_a_second_backward_pass_gives_the_same(host_backend, name):
    args = next(dispatched(name))
    leaves = leaves_of(name, args)
    result = OPS[name](*args)
    upstream = torch.randn_like(result)
    first = torch.autograd.grad(result, leaves, upstream, retain_graph=True)
    assert_close(torch.autograd.grad(result, leaves, upstream), first)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_a_second_derivative_is_refused(host_backend, name):
    args = next(dispatched(name))
    leaves = leaves_of(name, args)
    gradient, *_ = torch.autograd.grad(OPS[name](*args).square().sum(), leaves, create_graph=True)
    with pytest.raises(NotImplementedError, match=f"{name} has no second derivative"):
        gradient.sum().backward()


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_a_forward_mode_tangent_is_refused(name):
    first, *rest = next(dispatched(name))
    refused = pytest.raises(NotImplementedError, match=f"{name} has no forward-mode derivative")
    with refused:
        torch.func.jvp(lambda x: OPS[name](x, *rest), (first,), (torch.ones_like(first),))
    with forward_ad.dual_level():
        OPS[name](first, *rest)
        with refused:
            OPS[name](forward_ad.make_dual(first, torch.ones_like(first)), *rest)
