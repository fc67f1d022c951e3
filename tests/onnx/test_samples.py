"""Each op's samples are exported at other sizes, and then run at their own, and with no boxes or points."""

import functools
import inspect

import pytest
import torch
from torch import Tensor

import mmops
from mmops._core.registry import get_op
from mmops.layout import Batch, LayoutTensor
from mmops.onnx._lowerings import LOWERINGS, REFUSALS
from mmops.testing import assert_close, calls
from mmops.testing.sample import Make, inputs_of
from tests.onnx.exporting import Call, export, in_onnx_runtime, in_openvino, needs_dynamo

# For each of an op's tensors, a letter for each axis that may vary. K counts boxes, points or queries.
# S counts sparse sites, which can't be repeated.
GROWTH = {"K": 2, "M": 3, "N": 1, "H": 2, "W": 3, "P": 4, "S": -1}
POOLING, PAIRS = "N.HW K", "K M"
AXES = {
    "assign_score_withk": "NK NP NP NK",
    "ball_query": "NP NK",
    "batched_nms": "K K K",
    "bbox_overlaps": PAIRS,
    "bezier_align": POOLING,
    "border_align": "N.HW NK",
    "box_iou_quadri": PAIRS,
    "box_iou_rotated": PAIRS,
    "carafe": "N N",
    "convert_color": "N",
    "correlation": "N.HW N.HW",
    "deform_conv2d": "N N",
    "deform_roi_pool": "N.HW K K",
    "diff_iou_rotated_2d": "NK NK",
    "dynamic_scatter": "K K",
    "dynamic_voxelization": "K",
    "flip": "N",
    "furthest_point_sample": "NP",
    "furthest_point_sample_with_dist": "NPP",
    "furthest_point_sample_with_features": "N.P",
    "gather_points": "N.P NK",
    "grouping_operation": "N.P NK",
    "knn": "NP NK",
    "min_area_polygons": "K",
    "modulated_deform_conv2d": "N N N",
    "multi_scale_deform_attn": "N . . NK NK",
    "nms": "K K",
    "nms_quadri": "K K K",
    "nms_rotated": "K K K",
    "points_in_boxes_all": "NP NK",
    "points_in_boxes_part": "NP NK",
    "points_in_polygons": PAIRS,
    "prroi_pool": POOLING,
    "pyramid_roi_align": ". . . . . . K K",
    "roi_align": POOLING,
    "roi_align_rotated": POOLING,
    "roi_pool": POOLING,
    "roiaware_pool3d": "K P P",
    "roipoint_pool3d": "NP NP NK",
    "rotated_feature_align": "N.HW NHW",
    "sigmoid_focal_loss": "K K",
    "soft_nms": "K K K",
    "sparse_convolution": "P . .K .P",
    "sparse_max_pool": "P .K .P",
    "sparse_rulebook": "S",
    "three_interpolate": "N.P NK NK",
    "three_nn": "NK NP",
    "upfirdn2d": "N.HW",
    "voxelization": "K",
}
FAMILIES = {name: each.write.__module__.rpartition(".")[2] for name, each in LOWERINGS.items()}
IN_OPENVINO = [
    op for op, it in FAMILIES.items() if it in ("pooling", "suppression", "convolution", "attention")
]


class Case:
    """A sample as a function of its tensors."""

    def __init__(self, op, sample):
        self.op, self.name = op, f"{op.name}: {sample.name}"
        self.arguments = inspect.signature(op.public).bind(*sample.args, **sample.kwargs).arguments
        self.tensors = {key: it.detach() for key, it in self.arguments.items() if isinstance(it, Tensor)}
        self.letters = dict(zip([spec.name for spec in op.tensors], AXES[op.name].split(), strict=False))
        try:
            self.example = self.resized(lambda letter, size: size + GROWTH[letter])
            self(*self.example)
        except (
            ValueError,
            IndexError,
            RuntimeError,
        ):  # It is a form with other axes, or with nothing to repeat.
            self.letters, self.example = {}, list(self.tensors.values())

    def axes(self, key):
        return {at: letter for at, letter in enumerate(self.letters.get(key, "")) if letter != "."}

    def resized(self, new_size):
        resized = []
        for key, tensor in self.tensors.items():
            for axis, letter in self.axes(key).items():
                size = tensor.shape[axis]
                tensor = tensor.index_select(axis, torch.arange(new_size(letter, size)) % max(size, 1))
            resized.append(tensor.contiguous())
        return resized

    def __call__(self, *tensors):
        results = self.op.public(**self.arguments | dict(zip(self.tensors, tensors, strict=True)))
        return [results] if isinstance(results, Tensor) else list(results)


def is_ordinary(op, sample):
    """Leave out what the docs leave to the runtime."""
    if sample.host_raises or sample.large or isinstance(sample.args[0], LayoutTensor | Batch):
        return False
    tensors = calls.tensors_in((sample.args, sample.kwargs))
    if op.name in IN_OPENVINO:  # Its integers have 32 bits, and it can't compile what is always empty.
        return all(it.double().abs().lt(1e5).all() and (it.numel() or it.dim() == 1) for it in tensors)
    has_maps = tensors[0].dim() == 2 or tensors[0].numel() > 0
    return has_maps and all(it.abs().lt(1e5).all() for it in tensors if it.is_floating_point())


@functools.cache
def cases_of(name, dtype=torch.float32):
    op, inputs = get_op(name), inputs_of(name)
    samples = inputs.build_samples(Make("cpu", dtype if dtype in inputs.dtypes else inputs.dtypes[0]))
    cases = [Case(op, sample) for sample in samples.values() if is_ordinary(op, sample)]
    # An index out of range gives NaN.
    return [case for case in cases if not any(each.isnan().any() for each in case(*case.tensors.values()))]


def export_together(exporter, cases, opset):
    def call_each(*tensors):
        rest = iter(tensors)
        return [result for case in cases for result in case(*[next(rest) for _ in case.tensors])]

    example = [tensor.clone() for case in cases for tensor in case.example]
    dynamic = [list(case.axes(key)) for case in cases for key in case.tensors]
    return export(exporter, Call(call_each), example, dynamic, opset)


def assert_all_agree(run, cases):
    faults = []
    for sizes in (lambda letter, size: size, lambda letter, size: 0 if letter in "KS" else size):
        inputs = [case.resized(sizes) for case in cases]
        results = iter(run(*[tensor for each in inputs for tensor in each]))
        for case, tensors in zip(cases, inputs, strict=True):
            expected = case(*tensors)
            try:
                assert_close([next(results) for _ in expected], expected)
            except AssertionError as error:
                faults.append(f"{case.name}, {[tuple(each.shape) for each in tensors]}: {error}")
    assert not faults, "\n".join(faults)


@pytest.fixture(autouse=True)
def on_reference():
    with mmops.use_backend("reference"):
        yield


def assert_runs(exporter, cases, opset):
    assert any(case.letters for case in cases)
    proto = export_together(exporter, cases, opset)
    assert_all_agree(in_onnx_runtime(proto), cases)
    if cases[0].op.name in IN_OPENVINO:
        assert_all_agree(in_openvino(proto), cases)


@pytest.mark.parametrize("name", LOWERINGS)
def test_every_sample_at_the_least_opset(name):
    assert_runs("torchscript", cases_of(name), LOWERINGS[name].least_opset)


@pytest.mark.parametrize("name", IN_OPENVINO)
def test_every_sample_at_the_default_opset(name):
    """Only these ops are written with other operators there."""
    assert_runs("torchscript", cases_of(name), 20)


@needs_dynamo
@pytest.mark.parametrize("family", sorted(set(FAMILIES.values())))
def test_two_samples_of_each_op_by_the_dynamo_exporter(family):
    """It writes the same nodes, and takes a second for each sample."""
    by_op = [
        [case for case in cases_of(name) if case.letters] for name in LOWERINGS if FAMILIES[name] == family
    ]
    assert_runs("dynamo", [case for cases in by_op for case in (cases[0], cases[len(cases) // 2])], 20)


@pytest.mark.parametrize("opset", [11, 20])
@pytest.mark.parametrize("name", LOWERINGS)
def test_float64_runs_or_is_refused(name, opset):
    cases, opset = cases_of(name, torch.float64)[:1], max(opset, LOWERINGS[name].least_opset)
    if name in ("batched_nms", "nms", "roi_pool", "sigmoid_focal_loss", "upfirdn2d"):
        with pytest.raises(NotImplementedError, match=f"{name} can't .* float64"):
            export_together("torchscript", cases, opset)
    else:
        assert_all_agree(in_onnx_runtime(export_together("torchscript", cases, opset)), cases)


def test_every_op_has_a_lowering_or_a_reason():
    built_in = [
        get_op(name) for name in mmops.list_ops() if get_op(name).public.__module__.startswith("mmops.")
    ]
    assert {op.name for op in built_in if op.tensors} == LOWERINGS.keys() ^ REFUSALS.keys()
