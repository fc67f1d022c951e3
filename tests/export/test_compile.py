import shutil

import pytest
import torch

import mmops
from mmops import ops
from mmops._core import registry
from mmops.testing import assert_close
from mmops.testing.sample import Make, inputs_of
from mmops.testing.targets import temporary_backend
from tests.export.models import MODELS, Pooling, TwoStages, outputs_and_gradients, randomised, rois
from tests.versions import needs_torch

pytestmark = pytest.mark.usefixtures("data_dependent_sizes")


@pytest.mark.parametrize("kind", MODELS)
def test_one_graph_gives_eagers_outputs_and_gradients_at_any_size(kind):
    model = randomised(kind())
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for count in (17, 40, 7):
        inputs = kind.inputs(count)
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_close(outputs_and_gradients(compiled, inputs), outputs_and_gradients(model, inputs))


def test_a_count_that_changes_down_to_one_and_none():
    model = randomised(Pooling())
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for count in (5, 9, 1, 0):
        inputs = Pooling.inputs(count)
        assert_close(outputs_and_gradients(compiled, inputs), outputs_and_gradients(model, inputs))


@pytest.mark.skipif(shutil.which("g++") is None, reason="Inductor needs a C++ compiler on the CPU")
@needs_torch("2.8", "Inductor's right reading of a column of rows that depend on data")
def test_inductor_with_nms_that_keeps_many_one_and_none():
    model = randomised(TwoStages())
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    input, proposals, scores = TwoStages.inputs(17)
    input = input.contiguous(memory_format=torch.channels_last)
    for kept in (scores, torch.eye(17)[3], torch.zeros(17)):
        inputs = input, proposals, kept
        assert_close(outputs_and_gradients(compiled, inputs), outputs_and_gradients(model, inputs))


@pytest.fixture
def spy():
    """A backend that serves only while pinned, and lists what it was asked."""
    backend, calls = mmops.Backend("spy", "cpu", priority=-1), []

    @backend.kernel("roi_align")
    def forward(input, rois, output_size, *_):
        calls.append("forward")
        return input.new_zeros(len(rois), input.shape[1], *output_size)

    @forward.backward()
    def backward(grad_output, input, *_):
        calls.append("backward")
        return torch.zeros_like(input)

    with temporary_backend(backend):
        yield calls


def test_a_pin_reaches_a_compiled_graph_and_its_backward_and_then_ends(spy):
    compiled = torch.compile(ops.RoIAlign(2), backend="aot_eager", fullgraph=True)
    input = torch.randn(2, 4, 10, 12, requires_grad=True)
    for count, pinned in [(3, False), (3, True), (5, True), (8, True), (8, False)]:
        spy.clear()
        if pinned:
            with mmops.use_backend("spy"):
                output = compiled(input, rois(count))
        else:
            output = compiled(input, rois(count))
        output.sum().backward()
        assert spy == ["forward", "backward"] * pinned and len(output) == count


@needs_torch("2.8", "a pin inside a whole graph")
def test_a_pin_inside_compiled_code(spy):
    @torch.compile(backend="aot_eager", fullgraph=True)
    def pool_twice(input, boxes):
        with mmops.use_backend("Spy"):
            pinned = ops.roi_align(input, boxes, 2)
        return pinned, ops.roi_align(input, boxes, 2)

    input, boxes = torch.randn(2, 4, 10, 12, requires_grad=True), rois(3)
    pinned, free = pool_twice(input, boxes)
    (pinned + free).sum().backward()
    assert spy == ["forward", "backward"]
    assert_close(free, ops.roi_align(input, boxes, 2))


def test_autocast():
    model = randomised(MODELS[1]())
    compiled, inputs = torch.compile(model, backend="aot_eager", fullgraph=True), model.inputs(4)
    with torch.autocast("cpu", torch.bfloat16):
        actual, expected = compiled(*inputs), model(*inputs)
    assert actual[0].dtype == torch.bfloat16
    assert_close(actual, expected)


def test_a_bad_value_still_raises_when_the_graph_runs():
    compiled, boxes = torch.compile(ops.RoIAlign(2), backend="aot_eager", fullgraph=True), rois(3)
    boxes[1, 0] = 2
    with pytest.raises(ValueError, match="rois row 1 has batch index 2"):
        compiled(torch.randn(2, 4, 10, 12), boxes)


# `nms_match` returns Python lists.
TRACEABLE = [
    name
    for name in mmops.list_ops()
    if isinstance(registry.get_op(name), mmops.TensorOp) and name != "nms_match"
]


# Older compilers break the graph at these functions' arithmetic on options.
LEAST_TORCH = {"voxelization": "2.8", "dynamic_voxelization": "2.8", "sparse_rulebook": "2.9"}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=needs_torch(LEAST_TORCH.get(name, "2.5"), "one graph")) for name in TRACEABLE],
)
def test_every_function_traces_whole_with_dynamic_sizes(name):
    function, inputs = registry.get_op(name).public, inputs_of(name)
    sample = next(iter(inputs.build_samples(Make("cpu", inputs.dtypes[0])).values()))
    compiled = torch.compile(function, backend="eager", fullgraph=True, dynamic=True)
    with mmops.use_backend("reference"):
        assert_close(compiled(*sample.args, **sample.kwargs), function(*sample.args, **sample.kwargs))
