"""What must hold for each op that has tensors, on each backend, drawn from the op's own samples."""

import math
import random

import pytest
import torch
from torch.autograd import forward_ad

import mmops
from mmops._core import registry
from mmops._core.select import choose
from mmops.testing import assert_close, calls
from mmops.testing.sample import Make, inputs_of

OPS = {name: op for name in mmops.list_ops() if (op := registry.get_op(name)).tensors}
DIFFERENTIABLE = [name for name, op in OPS.items() if op.differentiable]
WITH_COORDINATES = [name for name, op in OPS.items() if any(each.role == "coordinate" for each in op.tensors)]
WITH_COORDINATES.remove("upfirdn2d")  # Its filter is no position, and is required to be finite.
HOSTILE = [math.nan, math.inf, -math.inf, 1e30, -1e30, 0.0, -1.0]
SEEDS = 20
# Beside an infinite weight, the order of the sums decides between an infinity and NaN.
WEIGHTED = ("modulated_deform_conv2d", "multi_scale_deform_attn")
STRIDES = [torch.clone, calls.channels_last, calls.reversed_strides, calls.with_gaps]


@pytest.fixture(autouse=True)
def served(request):
    """An op may have only a `reference` kernel. It then falls back, and is left out where `cpu` is pinned."""
    options = request.node.callspec.params
    if registry.get_backend("cpu").find_kernel(options["name"]):
        yield
    elif options.get("host_backend") == "cpu" or request.node.originalname.endswith("on_the_cpu"):
        pytest.skip(f"cpu has no {options['name']} kernel")
    else:
        with mmops.use_backend("reference"):
            yield


def dispatched(name, dtype=None):
    """Yield the arguments that each sample passes to a kernel."""
    op, inputs = OPS[name], inputs_of(name)
    for sample in inputs.build_samples(Make("cpu", dtype or inputs.dtypes[0])).values():
        if sample.large:
            continue
        try:
            args = op.normalise(*sample.args, **sample.kwargs)
        except ValueError:
            continue
        if not sample.host_raises and not op.is_trivial(args):
            yield list(args)


def leaves_of(name, args):
    return [args[at].requires_grad_() for at in OPS[name].differentiable if args[at] is not None]


def differentiable_results(name, args):
    results = calls.tensors_in(OPS[name](*args))
    return tuple(results[at] for at in OPS[name].differentiable_results)


def spoiled(name, draw):
    """Give a sample other strides, and its coordinates hostile values, swapped sides or no extent."""
    op = OPS[name]
    args = draw.choice(list(dispatched(name, draw.choice(inputs_of(name).dtypes))))
    for at, spec in enumerate(op.tensors):
        if args[at] is not None and spec.role == "coordinate":
            args[at] = args[at].clone(memory_format=torch.contiguous_format)
            rows = args[at].view(-1, args[at].shape[-1])
            rows = rows[:, 1:] if spec.name in ("rois", "beziers") else rows  # A wrong batch index raises.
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


@pytest.mark.parametrize("name", OPS)
def test_inference_mode(host_backend, name):
    expected = OPS[name](*next(dispatched(name)))
    with torch.inference_mode():
        assert_close(OPS[name](*next(dispatched(name))), expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_a_second_backward_pass_gives_the_same(host_backend, name):
    args = next(dispatched(name))
    leaves = leaves_of(name, args)
    results = differentiable_results(name, args)
    upstream = [torch.randn_like(each) for each in results]
    first = torch.autograd.grad(results, leaves, upstream, retain_graph=True)
    assert_close(torch.autograd.grad(results, leaves, upstream), first)


def as_function(name, args):
    """Return the op as a function of its differentiable tensors, and those."""
    places = [at for at in OPS[name].differentiable if args[at] is not None]

    def function(*tensors):
        given = dict(zip(places, tensors, strict=True))
        return differentiable_results(name, [given.get(at, each) for at, each in enumerate(args)])

    return function, tuple(args[at] for at in places)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_second_derivatives_agree_with_finite_differences(name):
    function, inputs = as_function(name, next(dispatched(name, torch.float64)))
    inputs = [each.requires_grad_() for each in inputs]
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True, check_undefined_grad=False)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_func_transforms_give_eagers_gradients(name):
    function, inputs = as_function(name, next(dispatched(name)))

    def loss(*tensors):
        return sum(each.square().sum() for each in function(*tensors))

    def eager(*tensors):
        leaves = [each.clone().requires_grad_() for each in tensors]
        return torch.autograd.grad(loss(*leaves), leaves)

    gradient = torch.func.grad(loss, argnums=tuple(range(len(inputs))))
    expected, halved = eager(*inputs), (inputs[0] / 2, *inputs[1:])
    assert_close(gradient(*inputs), expected)
    assert_close(torch.func.vjp(loss, *inputs)[1](torch.ones_like(loss(*inputs))), expected)
    batch = [torch.stack(pair) for pair in zip(inputs, halved, strict=True)]
    both = [torch.stack(pair) for pair in zip(expected, eager(*halved), strict=True)]
    assert_close(torch.vmap(gradient)(*batch), both)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_a_forward_mode_tangent_is_refused(name):
    args, at = next(dispatched(name)), OPS[name].differentiable[0]
    first = args[at]

    def call(tensor):
        return OPS[name](*args[:at], tensor, *args[at + 1 :])

    refused = pytest.raises(NotImplementedError, match=f"{name} has no forward-mode derivative")
    with refused:
        torch.func.jvp(call, (first,), (torch.ones_like(first),))
    with forward_ad.dual_level():
        call(first)
        with refused:
            call(forward_ad.make_dual(first, torch.ones_like(first)))
