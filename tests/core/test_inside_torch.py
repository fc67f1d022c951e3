"""Where ops meet the rest of torch: the compiler, graphs that are replayed, and what autograd keeps."""

import logging
import warnings
import weakref

import pytest
import torch

import mmops
from mmops import ops
from mmops._core import registry
from mmops.testing import assert_close, temporary_backend
from mmops.testing.sample import Make, inputs_of

BOXES = torch.tensor([[0.0, 0, 4, 4], [0, 0, 4, 3], [5, 5, 8, 8], [1, 1, 2, 2]])
SCORES = torch.tensor([0.9, 0.8, 0.7, 0.1])
ROIS = torch.tensor([[0.0, 0, 0, 2, 2]])
TENSOR_OPS = [op for op in map(registry.get_op, mmops.list_ops()) if isinstance(op, mmops.TensorOp)]


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def first_call(op):
    inputs = inputs_of(op.name)
    sample = next(iter(inputs.build_samples(Make("cpu", inputs.dtypes[0])).values()))
    args = op.normalise(*sample.args, **sample.kwargs)
    return args[: len(op.tensors)], args[len(op.tensors) :]


def test_no_frame_of_a_backend_is_compiled():
    backend, compiling = mmops.Backend("spy", "cpu", priority=1), []

    def note(tensor):
        compiling.append(torch.compiler.is_compiling())
        return tensor + 0

    backend.kernel("nms")(lambda boxes, *_: note(torch.arange(len(boxes))))
    kernel = backend.kernel("flip")(lambda x, dims: note(x))
    kernel.backward()(lambda grad_output, *_: note(grad_output))

    def step(x):
        kept = ops.nms(BOXES, SCORES, 0.5)[1]
        torch.compiler.disable(ops.flip)(x, True).sum().backward()
        ops.flip(x, True).sum().backward()
        return kept

    torch.compiler.reset()
    with temporary_backend(backend):
        assert torch.compile(step, backend="eager")(torch.ones(2, 2, requires_grad=True)).tolist() == [
            0,
            1,
            2,
            3,
        ]
    assert compiling == [False] * 5


def test_many_kinds_of_call_beside_graph_breaks_cause_no_complaint(caplog):
    def detect(boxes, scores):
        for threshold in range(12):
            kept = ops.nms(boxes, scores, 0.5, max_num=threshold)[1]
            ops.bbox_overlaps(boxes[kept], boxes)
        return kept

    torch.compiler.reset()
    logger = logging.getLogger("torch._dynamo")
    logger.addHandler(caplog.handler)
    try:
        assert torch.compile(detect, backend="eager")(BOXES, SCORES).tolist() == [0, 2, 3]
    finally:
        logger.removeHandler(caplog.handler)
    assert not [each.message for each in caplog.records if "_limit" in each.getMessage()]


def traced(function, *example):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.jit.trace(function, example, check_trace=False)


def exported(function, *example):
    """The bare graph, which has none of the guards that `module()` puts before it."""
    return torch.export.export(Calling(function), example, strict=False).graph_module


@pytest.mark.parametrize("record", [traced, exported])
def test_a_replayed_graph_gives_the_functions_own_error(record):
    suppress = record(lambda boxes, scores: ops.nms(boxes, scores, 0.5), BOXES, SCORES)
    for scores in (torch.rand(5000), SCORES[:, None]):
        with pytest.raises((ValueError, RuntimeError), match=r"scores must have shape \(4,\)"):
            suppress(BOXES, scores)
    pool = record(lambda maps, rois: ops.roi_align(maps, rois, 2), torch.ones(1, 1, 4, 4), ROIS)
    with pytest.raises((ValueError, RuntimeError), match=r"rois must have shape \(K, 5\), got \(1, 6\)"):
        pool(torch.ones(1, 1, 4, 4), torch.zeros(1, 6))


@pytest.mark.parametrize("op", TENSOR_OPS, ids=lambda op: op.name)
def test_every_op_checks_what_a_graph_passes(op):
    assert op.check is not None


def test_options_and_gradients_are_checked_below_the_op():
    maps = torch.ones(1, 1, 4, 4)
    with pytest.raises(ValueError, match="output_size must be at least 1"):
        torch.ops.mmops.roi_align(maps, ROIS, [2, -2], 1.0, 0, "avg", True)
    with pytest.raises(ValueError, match=r"shape \(1, 1, 2, 2\), but its backward got \(1, 1, 1, 1\)"):
        options = [2, 2], 1.0, 0, "avg", True, [True], None
        torch.ops.mmops.roi_align_backward(torch.ones(1, 1, 1, 1), maps, ROIS, *options)


def test_boxes_chosen_by_their_scores_export():
    def detect(boxes, scores):
        dets, kept = ops.nms(boxes[scores > 0.3], scores[scores > 0.3], 0.5)
        return dets, ops.bbox_overlaps(boxes[kept], boxes)

    program = torch.export.export(Calling(detect), (BOXES, SCORES), strict=False).module()
    for scores in (SCORES, SCORES.flip(0), SCORES * 0):
        assert_close(program(BOXES, scores), detect(BOXES, scores))


@pytest.mark.parametrize("op", TENSOR_OPS, ids=lambda op: op.name)
def test_every_op_exports_with_rows_that_depend_on_data(op):
    tensors, options = first_call(op)
    # A layer's weights and a table of levels have the sizes that the model was built with.
    fixed = ("weight", "bias", "spatial_shapes", "level_start_index")
    chosen = [at for at, spec in enumerate(op.tensors) if tensors[at] is not None and spec.name not in fixed]

    def call(*masks):
        rows = {at: tensors[at][mask] for at, mask in zip(chosen, masks, strict=True)}
        return op(*[rows.get(at, each) for at, each in enumerate(tensors)], *options)

    masks = tuple(torch.ones(len(tensors[at]), dtype=torch.bool) for at in chosen)
    with mmops.use_backend("reference"):
        program = torch.export.export(Calling(call), masks, strict=False)
        assert_close(program.module()(*masks), op(*tensors, *options))


def test_the_second_derivative_of_one_bin():
    ones = torch.ones(1, 1, 2, 2, requires_grad=True)
    pooled = ops.roi_align(ones, ROIS, 1)
    (gradient,) = torch.autograd.grad((pooled * pooled).sum() / 2, ones, create_graph=True)
    assert torch.autograd.grad(gradient.sum(), ones)[0].flatten().tolist() == [0.25] * 4


def test_a_transform_inside_compiled_code():
    gradient, maps = (
        torch.func.grad(lambda x: ops.roi_align(x, ROIS, 1).square().sum()),
        torch.rand(1, 1, 2, 2),
    )
    assert_close(torch.compile(gradient, backend="aot_eager")(maps), gradient(maps))


LINEAR = {
    "roi_align": lambda maps: ops.roi_align(maps, ROIS, 2),
    "no RoIs": lambda maps: ops.roi_align(maps, ROIS[:0], 2),
    "deform_roi_pool": lambda maps: ops.deform_roi_pool(maps, ROIS, None, 2),
    "roi_align_rotated": lambda maps: ops.roi_align_rotated(maps, torch.tensor([[0.0, 2, 2, 2, 2, 1]]), 2, 1),
    "flip": lambda maps: ops.flip(maps, True),
}


@pytest.mark.parametrize("watched", [False, True])
@pytest.mark.parametrize("name", LINEAR)
def test_a_linear_op_keeps_only_the_shape_of_its_input(host_backend, name, watched):
    leaf = torch.randn(1, 2, 4, 4).contiguous(memory_format=torch.channels_last).requires_grad_()
    (expected,) = torch.autograd.grad(LINEAR[name](leaf).sum(), leaf)
    hidden = leaf * 1
    with torch.autograd.profiler.profile(enabled=watched):
        result = LINEAR[name](hidden)
    alive = weakref.ref(hidden.relu_())
    del hidden
    assert alive() is None
    assert_close(torch.autograd.grad(result.mul_(1).sum(), leaf)[0], expected)


def test_a_backward_that_takes_no_stand_ins_gets_the_input_itself():
    backend = mmops.Backend("acme", "cpu", priority=1)
    backend.kernel("flip")(lambda x, dims: x.flip(dims)).backward()(lambda grad_output, x, dims: x.clone())
    x = torch.rand(2, 2, requires_grad=True)
    with temporary_backend(backend):
        assert torch.equal(torch.autograd.grad(ops.flip(x, True).sum(), x)[0], x)
