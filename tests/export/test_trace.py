"""What `torch.jit.trace` records of each op and Module holds for other sizes."""

import itertools

import pytest
import torch
from torch import rand, randn

import mmops
from mmops import ops
from mmops._core import registry
from mmops.ops.point_sample import generate_grid
from mmops.testing import assert_close, calls
from mmops.testing.sample import Make, inputs_of
from tests.export.models import randomised
from tests.export.test_copies import CASES, MODULES

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")

# `nms_match` returns a list, whose length a trace fixes.
OPS = [name for name in mmops.list_ops() if registry.get_op(name).tensors and name != "nms_match"]
DENSE_MODULES = [name for name in MODULES if not issubclass(getattr(ops, name), ops.SparseModule)]
# These take a second form of input, told by its shape: offsets larger than the output, points of more than
# three columns, boxes for reference points, or a second map that is the larger. A trace takes one form.
TWO_FORMS = {
    *("modulated_deform_conv2d", "ModulatedDeformConv2d", "three_nn", "MultiScaleDeformableAttention"),
    *("ConcatCell", "GlobalPoolingCell", "SumCell"),
}


def resized(tensors):
    """Yield the tensors with some axes made longer or shorter. Most combinations fit no op."""
    sizes = sorted({size for each in tensors for size in each.shape} - {0})
    for chosen in [*itertools.combinations(sizes, 1), *itertools.combinations(sizes, 2)]:
        yield [each.repeat([1 + (size in chosen) for size in each.shape]) for each in tensors]
        yield [each.repeat([1 + (size in chosen) for size in each.shape[:-1]] + [1]) for each in tensors]
    for chosen in set(sizes) - {1, 2}:
        yield [each[tuple(slice(size - (size == chosen)) for size in each.shape)] for each in tensors]
    for axis in range(tensors[0].dim()):
        yield [torch.cat([tensors[0]] * 2, axis), *tensors[1:]]
        yield [torch.cat([each] * 2, axis) if axis < each.dim() else each for each in tensors]


def sizes_that_held(name, function, args, kwargs):
    """Trace the call, and compare it with the eager one at each other size that the function takes."""

    def call(*tensors):
        given = iter(tensors)
        new_args, new_kwargs = calls.map_tensors(lambda _: next(given), (args, kwargs))
        return tuple(calls.tensors_in(function(*new_args, **new_kwargs)))

    def result_of(run, tensors, may_refuse):
        try:
            return calls.tensors_in(run(*tensors))
        except (ValueError, RuntimeError):
            if not may_refuse:
                raise

    example, held = calls.tensors_in((args, kwargs)), 0
    with torch.no_grad(), mmops.use_backend("reference"), torch.jit.optimized_execution(False):
        traced = torch.jit.trace(call, tuple(example), check_trace=False)
        for tensors in resized(example):
            expected = result_of(call, tensors, may_refuse=True)
            if expected and (actual := result_of(traced, tensors, may_refuse=name in TWO_FORMS)):
                assert_close(actual, expected)
                held += 1
    return held


@pytest.mark.parametrize("name", OPS)
def test_an_op(name):
    inputs, function = inputs_of(name), registry.get_op(name).public
    samples = inputs.build_samples(Make("cpu", inputs.dtypes[0])).values()
    usual = [each for each in samples if not each.large and not each.host_raises][:3]
    assert sum(sizes_that_held(name, function, each.args, each.kwargs) for each in usual)


@pytest.mark.parametrize("name", DENSE_MODULES)
def test_a_module(name):
    arguments, make_inputs = CASES[name]
    module = randomised(getattr(ops, name)(*arguments)).eval().requires_grad_(False)
    assert sizes_that_held(name, module, make_inputs(randn(2, 9, 4, 4)), {})


SPARSE = ops.SparseSequential(ops.SubMConv2d(3, 3, 3), ops.SparseConv2d(3, 3, 2, 2), ops.SparseMaxPool2d(2))
CELL = ops.GlobalPoolingCell(with_out_conv=False)
COMPOSED = {
    "bias_act": (lambda x, bias: ops.bias_act(x, bias, act="lrelu"), [(2, 3, 5), (3,)]),
    "boxes_iou3d": (ops.boxes_iou3d, [(3, 7), (4, 7)]),
    "chamfer_distance": (ops.chamfer_distance, [(3, 4, 2), (3, 5, 2)]),
    "diff_iou_rotated_3d": (ops.diff_iou_rotated_3d, [(2, 3, 7), (2, 3, 7)]),
    "filtered_lrelu": (lambda x: ops.filtered_lrelu(x, torch.ones(4), torch.ones(4), up=2), [(2, 3, 5, 6)]),
    "float labels": (lambda x: ops.batched_nms(x, x[:, 0], x[:, 1].round(), {"iou_thr": 0.1}), [(9, 4)]),
    "generate_grid": (lambda x: generate_grid(x.shape[0], 2, "cpu"), [(3,)]),
    "merging at a given size": (lambda x, y: CELL(x, x, y.shape[2:]), [(1, 2, 3, 4), (1, 2, 9, 10)]),
    "nms3d": (lambda x: ops.nms3d(x, x[:, 0], 0.1), [(9, 7)]),
    "points of RoIs": (ops.rel_roi_point_to_rel_img_point, [(3, 5), (3, 6, 2), (1, 1, 7, 8)]),
    "point_sample": (ops.point_sample, [(3, 4, 5, 6), (3, 7, 2)]),
}


@pytest.mark.parametrize("name", COMPOSED)
def test_a_function_that_is_no_op_of_its_own(name):
    function, shapes = COMPOSED[name]
    assert sizes_that_held(name, function, [rand(shape) for shape in shapes], {})


def test_sparse_layers():
    def network(features, sites):
        return SPARSE.requires_grad_(False)(ops.SparseConvTensor(features, sites, [8, 8], 2)).dense()

    sites = (rand(2, 8, 8) > 0.7).nonzero().int()
    assert sizes_that_held("sparse", network, (randn(len(sites), 3), sites), {})
