import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.export import Dim

import mmops
from mmops import ops
from mmops.testing import assert_close
from tests.export.models import TwoStages, randomised
from tests.versions import needs_torch

pytestmark = needs_torch("2.8", "ONNX export")


class Call(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleDict(layers)
        randomised(self)

    def forward(self, *tensors):
        return self.function(*tensors, **self.layers)


def export(model, example, dynamic=None, **options):
    """Return the operators of a plain export, and a function that runs it in ONNX Runtime."""
    shapes = None if dynamic is None else (tuple(dict.fromkeys(axes, Dim.DYNAMIC) for axes in dynamic),)
    if torch.__version__ < "2.9":  # These are the defaults from then on.
        options = {"dynamo": True, "opset_version": 20, **options}
    proto = torch.onnx.export(model, example, dynamic_shapes=shapes, verbose=False, **options).model_proto
    onnx.checker.check_model(proto, full_check=True)
    assert {node.domain for node in proto.graph.node} == {""} and not proto.functions
    session = onnxruntime.InferenceSession(proto.SerializeToString())

    def run(*tensors):
        feed = {slot.name: each.numpy() for slot, each in zip(session.get_inputs(), tensors, strict=True)}
        return [torch.from_numpy(each) for each in session.run(None, feed)]

    return {node.op_type for node in proto.graph.node}, run


def assert_agrees(run, model, *tensors):
    with torch.no_grad():
        assert_close(run(*tensors), list(model(*tensors)))


def map_and_rois(count, images=2, height=20, width=24):
    """RoIs on, across and off the map; inverted, empty, and with bins of a whole number of pixels."""
    start = torch.rand(count, 2) * 60 - 10
    size = torch.rand(count, 2) * 30
    size[::3] = torch.randint(-1, 4, size[::3].shape) * 12.0
    start[::3] = start[::3].round()
    rois = torch.cat([torch.randint(images, (count, 1)), start, start + size], 1)
    return torch.randn(images, 4, height, width), rois


def test_roi_align():
    def pool(input, rois):
        return [
            ops.roi_align(input, rois, (2, 3), 0.5, ratio, aligned=aligned)
            for ratio in (0, 2)
            for aligned in (True, False)
        ]

    model = Call(pool).eval()
    operators, run = export(model, map_and_rois(9), [(0, 2, 3), (0,)])
    assert "RoiAlign" in operators
    for sizes in [(90,), (1, 1), (0,), (30, 3, 7, 9)]:
        assert_agrees(run, model, *map_and_rois(*sizes))


def test_deform_roi_pool():
    def pool(input, rois, offset, pack):
        moved = [ops.deform_roi_pool(input, rois, offset, (2, 3), 0.5, ratio, 0.2) for ratio in (0, 2)]
        return [*moved, ops.deform_roi_pool(input, rois, input.new_zeros(0), 2), pack(input, rois)]

    def inputs(count, *sizes):
        return (*map_and_rois(count, *sizes), torch.randn(count, 2, 2, 3))

    model = Call(pool, pack=ops.ModulatedDeformRoIPoolPack(2, 4, 8, spatial_scale=0.5)).eval()
    operators, run = export(model, inputs(9), [(0, 2, 3), (0,), (0,)])
    assert "RoiAlign" in operators
    for sizes in [(300,), (1, 1), (0,), (30, 3, 7, 9)]:
        assert_agrees(run, model, *inputs(*sizes))


def crowd(count):
    """Whole-numbered boxes, some inverted or empty, with tied and negative scores, and far-apart labels."""
    start = torch.randint(-20, 20, (count, 2))
    boxes = torch.cat([start, start + torch.randint(-3, 25, (count, 2))], 1).float()
    return boxes, torch.randint(-8, 16, (count,)) / 16, torch.randint(-1, 3, (count,)) << 40


def test_nms():
    def suppress(boxes, scores, labels):
        options = {"offset": 1, "score_threshold": 0.25, "max_num": 7}
        return [
            *ops.nms(boxes, scores, 0.5),
            *ops.nms(boxes, scores, 0.25, **options),
            *ops.nms(boxes, scores, 1.5),
            *ops.batched_nms(boxes, scores, labels, {"iou_threshold": 0.25}),
            *ops.batched_nms(boxes, scores, labels, {"iou_threshold": 0.5, **options}),
        ]

    model = Call(suppress).eval()
    operators, run = export(model, crowd(20), [(0,)] * 3)
    assert "NonMaxSuppression" in operators
    for count in (400, 20, 1, 0):
        assert_agrees(run, model, *crowd(count))


def test_the_count_that_nms_leaves_shapes_the_next_stage():
    model = Call(lambda *tensors, stages: stages(*tensors), stages=TwoStages()).eval()
    _, run = export(model, TwoStages.inputs(17), TwoStages.dynamic)
    input, proposals, scores = TwoStages.inputs(30)
    for kept in (scores, torch.eye(30)[3], torch.zeros(30)):
        assert_agrees(run, model, input, proposals, kept)


def test_deformable_convolutions():
    model = Call(
        lambda input, **layers: [layer(input) for layer in layers.values()],
        plain=ops.DeformConv2dPack(4, 6, (3, 2), (2, 1), (1, 2), (1, 2), groups=2, deform_groups=4),
        modulated=ops.ModulatedDeformConv2dPack(4, 6, 3, padding=1, deform_groups=2),
        unbiased=ops.ModulatedDeformConv2dPack(4, 4, 1, groups=4, bias=False),
    ).eval()
    operators, run = export(model, (torch.randn(2, 4, 9, 8),), [(0, 2, 3)])
    assert "DeformConv" in operators
    for shape in [(2, 4, 9, 8), (1, 4, 6, 13)]:
        assert_agrees(run, model, torch.randn(shape))


def test_deformable_attention():
    def attend(query, value, points, shapes, attention):
        return [attention(query, value=value, reference_points=points, spatial_shapes=shapes)]

    def inputs(images, queries, shapes):
        value = torch.randn(sum(h * w for h, w in shapes), images, 8)
        return torch.randn(queries, images, 8), value, torch.rand(images, queries, 2, 2), torch.tensor(shapes)

    model = Call(attend, attention=ops.MultiScaleDeformableAttention(8, 2, 2, 3)).eval()
    operators, run = export(model, inputs(2, 5, [(4, 6), (2, 3)]), [(0, 1), (0, 1), (0, 1), ()])
    assert "GridSample" in operators
    for sizes in [(2, 5, [(4, 6), (2, 3)]), (1, 11, [(7, 3), (1, 5)])]:
        assert_agrees(run, model, *inputs(*sizes))


def test_a_pinned_half_precision_program_that_was_exported_before():
    def detect(input, rois, scores):
        _, kept = ops.nms(rois[:, 1:], scores, 0.3)
        pooled = ops.roi_align(input.half().contiguous(memory_format=torch.channels_last), rois[kept], 2)
        return [pooled.permute(0, 2, 3, 1).view(-1, 16)]

    model, example = Call(detect).eval(), (*map_and_rois(20), torch.rand(20))
    with mmops.use_backend("reference"):
        program = torch.export.export(model, example)
    _, run = export(program, ())
    assert_agrees(run, model, *example)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda input, rois: ops.roi_align(input, rois, 2, pool_mode="max"),
            "roi_align with pool_mode='max'",
        ),
        (lambda input, rois: ops.nms(rois[:, 1:].double(), rois[:, 0], 0.5), "nms with float64 boxes"),
        (lambda input, rois: ops.roi_pool(input, rois, 2), "roi_pool"),
    ],
)
def test_what_onnx_cannot_express_is_named(function, message):
    with pytest.raises(torch.onnx.OnnxExporterError, match=message):
        export(Call(function).eval(), map_and_rois(3))
