"""Ops that use each thing that a `TensorOp` can declare. `test_declarations.py` runs these tests."""

import weakref

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import mmops
from mmops import Output, TensorOp, coordinate, feature, index
from mmops.testing import Sample, assert_close, conformance, sample_inputs, temporary_backend

reference = mmops.list_backends()[-1]
host = mmops.register_backend(mmops.Backend("host", "cpu", priority=1))
seen = []


def define(name, kernel, **declared):
    op = TensorOp(name, **declared)
    reference.kernel(name)(kernel)
    op.function(lambda *args: op(*args))
    return op


def define_waves(name, second):
    op = define(
        name,
        lambda x: (x.sin(), x.argmax(), x.exp()),
        tensors=[feature("x", "?", grad=True)],
        output=(Output("?", like="x"), Output("", like=torch.int64), second),
        shape=lambda x: (x.shape, (), x.shape),
    )
    sample_inputs(name)(lambda make: [Sample("some", (make.feature(make.normal(5)),))])
    return op


waves = define_waves("waves", Output("?", like="x", grad=True, saved=True))
waves_kernel = host.kernel("waves")(lambda x: (x.sin(), x.argmax(), x.exp()))
waves_kernel.backward(deterministic=True)(lambda sine, power, x, saved: sine * x.cos() + power * saved[0])

signs = define(
    "signs",
    lambda x: ((x > 0).nonzero()[:, 0], x[x > 0], x[x < 0]),
    tensors=[coordinate("x", "?")],
    output=(Output("?", like=torch.int64), Output("?", like="x"), Output("?", like="x")),
    shape=lambda x: (("positives",), ("positives",), (None,)),
)

pick = define(
    "pick",
    lambda x, at, scales, fill: x[at] * scales[0] + scales[1],
    tensors=[feature("x", "?", grad=True, saved=False), index("at", "?", dtype=torch.int32)],
    options="float[] scales=[2, 0.5], float fill=-1",
    output=Output("?", like="x"),
    shape=lambda x, at, *_: at.shape,
    empty=lambda x, at, scales, fill: x.new_full(at.shape, fill),
    waits_for_host=True,
)


@host.kernel("pick")
def pick_kernel(x, at, scales, fill):
    seen.append((at, scales))
    return x[at] * scales[0] + scales[1]


@pick_kernel.backward(stand_ins=True)
def pick_backward(grad_output, x, at, scales, fill):
    return torch.zeros_like(x).index_add_(0, at, grad_output * scales[0])


@pytest.fixture(params=["short path", "torch.library", "compiled"])
def called(request):
    def through_the_library(op):
        def call(*args):
            with torch.device("cpu"):
                return op(*args)

        return call

    torch.compiler.reset()
    return {
        "short path": lambda op: op,
        "torch.library": through_the_library,
        "compiled": lambda op: torch.compile(lambda *args: op(*args), backend="aot_eager", fullgraph=True),
    }[request.param]


@pytest.mark.parametrize("backend", ["host", "reference"])
def test_two_differentiable_results_and_a_saved_one(called, backend):
    x = torch.randn(5, requires_grad=True)
    with mmops.use_backend(backend):
        sine, place, power = called(waves)(x)
    assert not place.requires_grad
    assert_close(torch.autograd.grad((sine + 3 * power).sum(), x)[0], x.cos() + 3 * x.exp())


def test_derivatives_of_every_order():
    x = torch.randn(5, dtype=torch.float64, requires_grad=True)
    assert gradcheck(lambda x: waves(x)[2], x) and gradgradcheck(lambda x: waves(x)[::2], x)
    derivative = waves(x)[0]
    for expected in (x.cos(), -x.sin(), -x.cos()):
        (derivative,) = torch.autograd.grad(derivative.sum(), x, create_graph=True)
        assert_close(derivative, expected)
    assert_close(torch.func.jacrev(torch.func.grad(lambda x: waves(x)[0].sum()))(x), -x.sin().diag())


def test_a_differentiable_backward_gives_the_second_derivative_itself():
    backend, x = mmops.Backend("own", "cpu", priority=2), torch.ones(2, requires_grad=True)
    kernel = backend.kernel("waves")(waves_kernel.function)
    kernel.backward(differentiable=True)(lambda sine, power, x, saved: sine * 7 * x)
    with temporary_backend(backend):
        (gradient,) = torch.autograd.grad(waves(x)[0].sum(), x, create_graph=True)
        assert torch.autograd.grad(gradient.sum(), x)[0].tolist() == [7, 7]


def test_the_suite_passes_declared_results_and_notices_an_undeclared_one():
    for case in conformance.cases(["host", "reference"], ["waves"]):
        if case.check.__name__ in ("values", "gradcheck", "opcheck", "aliasing"):
            case.run()
    define_waves("careless_waves", Output("?", like="x"))
    with pytest.raises(AssertionError, match="result 2 has a gradient in `reference`"):
        next(conformance.cases(["reference"], ["careless_waves"])).run()


def test_sizes_that_depend_on_data_are_independent_unless_named_alike():
    class Signs(torch.nn.Module):
        def forward(self, x):
            places, positives, negatives = signs(x)
            return places * positives, torch.ones(negatives.shape[0])

    x = torch.tensor([1.0, -1, 2, 3])
    with mmops.use_backend("reference"):
        program = torch.export.export(Signs(), (x,))
        assert [each.tolist() for each in program.module()(x)] == [[0, 4, 9], [1]]
    (node,) = [node for node in program.graph.nodes if node.target == signs.overload]
    places, positives, negatives = (str(each.shape[0]) for each in node.meta["val"])
    assert places == positives != negatives


def test_a_kernel_must_keep_to_named_sizes():
    host.kernel("signs")(lambda x: (x.long(), x[1:], x))
    with pytest.raises(mmops.KernelResultError, match="one number of positives, got 3 and 2"):
        signs(torch.ones(3))


def test_list_defaults_and_int32_indices(called):
    x, at = torch.tensor([1.0, 2, 3], requires_grad=True), torch.tensor([2, 2], dtype=torch.int32)
    picked = called(pick)(x, at)
    assert picked.tolist() == [6.5, 6.5] and torch.autograd.grad(picked.sum(), x)[0].tolist() == [0, 0, 4]
    assert seen[-1][0].data_ptr() == at.data_ptr() and repr(seen[-1][1]) == "[2.0, 0.5]"
    assert called(pick)(x, at.long(), (1, 0)).tolist() == [3, 3] and seen[-1][0].dtype == torch.int32


def test_an_index_does_not_wrap_into_range():
    with pytest.raises(IndexError):
        pick(torch.ones(3), torch.tensor([2**32 + 1]))


def test_its_own_answer_for_empty_input(called):
    assert called(pick)(torch.ones(0), torch.tensor([0, 0])).tolist() == [-1, -1]


@pytest.mark.parametrize("backend", ["host", "reference"])
def test_an_unsaved_input_is_let_go(backend):
    x = torch.ones(3, requires_grad=True)
    hidden = x * 1
    with mmops.use_backend(backend):
        picked, alive = pick(hidden, torch.tensor([1])), weakref.ref(hidden)
    del hidden
    assert alive() is None and torch.autograd.grad(picked.sum(), x)[0].tolist() == [0, 2, 0]


def test_cuda_graphs_are_told_of_a_wait():
    unsafe = getattr(torch.Tag, "cudagraph_unsafe", None)
    if unsafe is None:
        pytest.skip("this torch has no such tag")
    assert unsafe in pick.overload.tags and unsafe in torch.ops.mmops.nms.default.tags
    assert unsafe not in waves.overload.tags


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"options": "Tensor[] more"}, "no tensor, got 'Tensor"),
        ({"options": "int a, *, int b"}, r"got '\*'"),
        ({"options": "int a=open()"}, "must be a literal"),
        ({"options": "int x"}, "different names"),
        ({"options": "str backend"}, "none of .*'backend'"),
        ({"tensors": [feature("x", "?", optional=True)]}, "first tensor"),
        ({"tensors": []}, "first tensor"),
        ({"output": Output("?", like="y")}, "like a dtype or one of .'x'., got 'y'"),
        ({"output": Output("?", like=torch.int64)}, "result 0 holds integers"),
        ({"output": Output("?", like="x", grad=False)}, "both a tensor and a result"),
        ({"output": (Output("?", like="x"),)}, "two or more"),
        ({"autocast": "half"}, "autocast must be"),
    ],
)
def test_what_cannot_be_honoured_raises_and_leaves_no_op(changes, message):
    declared = {"tensors": [feature("x", "?", grad=True)], "output": Output("?", like="x"), "shape": len}
    with pytest.raises(ValueError, match=message):
        TensorOp("refused", **{**declared, **changes})
    assert "refused" not in mmops.list_ops() and not hasattr(torch.ops.mmops, "refused")
