"""Harder inputs than the samples, whole models, opsets and refusals."""

import pytest
import torch

import mmops
from mmops import ops
from mmops._versions import TORCH
from tests.export.models import TwoStages
from tests.onnx.exporting import (
    Call,
    assert_agrees,
    by_both_exporters,
    export,
    in_onnx_runtime,
    needs_dynamo,
    operators,
)

at_old_and_new_opsets = pytest.mark.parametrize(
    ("exporter", "opset"), [pytest.param("dynamo", 20, marks=needs_dynamo), ("torchscript", 11)]
)


def map_and_rois(count, images=2, height=20, width=24):
    """RoIs on, across and off the map; inverted, empty, and with bins of a whole number of pixels."""
    start = torch.rand(count, 2) * 60 - 10
    size = torch.rand(count, 2) * 30
    size[::3] = torch.randint(-1, 4, size[::3].shape) * 12.0
    start[::3] = start[::3].round()
    rois = torch.cat([torch.randint(images, (count, 1)), start, start + size], 1)
    return torch.randn(images, 4, height, width), rois


@at_old_and_new_opsets
def test_roi_align(exporter, opset):
    def pool(input, rois):
        return [
            ops.roi_align(input, rois, (2, 3), 0.5, ratio, aligned=aligned)
            for ratio in (0, 2)
            for aligned in (True, False)
        ]

    model = Call(pool)
    run = in_onnx_runtime(export(exporter, model, map_and_rois(9), [(0, 2, 3), (0,)], opset))
    for sizes in [(90,), (1, 1), (0,), (30, 3, 7, 9)]:
        assert_agrees(run, model, *map_and_rois(*sizes))


@at_old_and_new_opsets
def test_deform_roi_pool(exporter, opset):
    def pool(input, rois, offset, pack):
        moved = [ops.deform_roi_pool(input, rois, offset, (2, 3), 0.5, ratio, 0.2) for ratio in (0, 2)]
        return [*moved, ops.deform_roi_pool(input, rois, input.new_zeros(0), 2), pack(input, rois)]

    def inputs(count, *sizes):
        return (*map_and_rois(count, *sizes), torch.randn(count, 2, 2, 3))

    model = Call(pool, pack=ops.ModulatedDeformRoIPoolPack(2, 4, 8, spatial_scale=0.5))
    run = in_onnx_runtime(export(exporter, model, inputs(9), [(0, 2, 3), (0,), (0,)], opset))
    for sizes in [(300,), (1, 1), (0,), (30, 3, 7, 9)]:
        assert_agrees(run, model, *inputs(*sizes))


def crowd(count):
    """Whole-numbered boxes, some inverted or empty, with tied and negative scores, and far-apart labels."""
    start = torch.randint(-20, 20, (count, 2))
    boxes = torch.cat([start, start + torch.randint(-3, 25, (count, 2))], 1).float()
    return boxes, torch.randint(-8, 16, (count,)) / 16, torch.randint(-1, 3, (count,)) << 40


@at_old_and_new_opsets
def test_nms(exporter, opset):
    def suppress(boxes, scores, labels):
        options = {"offset": 1, "score_threshold": 0.25, "max_num": 7}
        return [
            *ops.nms(boxes, scores, 0.5),
            *ops.nms(boxes, scores, 0.25, **options),
            *ops.nms(boxes, scores, 1.5),
            *ops.batched_nms(boxes, scores, labels, {"iou_threshold": 0.25}),
            *ops.batched_nms(boxes, scores, labels, {"iou_threshold": 0.5, **options}),
        ]

    model = Call(suppress)
    run = in_onnx_runtime(export(exporter, model, crowd(20), [(0,)] * 3, opset))
    for count in (400, 20, 1, 0):
        assert_agrees(run, model, *crowd(count))


@at_old_and_new_opsets
def test_the_count_that_nms_leaves_shapes_the_next_stage(exporter, opset):
    model = Call(lambda *tensors, stages: stages(*tensors), stages=TwoStages())
    run = in_onnx_runtime(export(exporter, model, TwoStages.inputs(17), TwoStages.dynamic, opset))
    input, proposals, scores = TwoStages.inputs(30)
    for kept in (scores, torch.eye(30)[3], torch.zeros(30)):
        assert_agrees(run, model, input, proposals, kept)


@at_old_and_new_opsets
def test_deformable_convolutions(exporter, opset):
    model = Call(
        lambda input, **layers: [layer(input) for layer in layers.values()],
        plain=ops.DeformConv2dPack(4, 6, (3, 2), (2, 1), (1, 2), (1, 2), groups=2, deform_groups=4),
        modulated=ops.ModulatedDeformConv2dPack(4, 6, 3, padding=1, deform_groups=2),
        unbiased=ops.ModulatedDeformConv2dPack(4, 4, 1, groups=4, bias=False),
    )
    run = in_onnx_runtime(export(exporter, model, (torch.randn(2, 4, 9, 8),), [(0, 2, 3)], opset))
    for shape in [(2, 4, 9, 8), (1, 4, 6, 13)]:
        assert_agrees(run, model, torch.randn(shape))


@at_old_and_new_opsets
def test_deformable_attention(exporter, opset):
    def attend(query, value, points, shapes, attention):
        return [attention(query, value=value, reference_points=points, spatial_shapes=shapes)]

    def inputs(images, queries, shapes):
        value = torch.randn(sum(h * w for h, w in shapes), images, 8)
        return torch.randn(queries, images, 8), value, torch.rand(images, queries, 2, 2), torch.tensor(shapes)

    model = Call(attend, attention=ops.MultiScaleDeformableAttention(8, 2, 2, 3))
    run = in_onnx_runtime(
        export(exporter, model, inputs(2, 5, [(4, 6), (2, 3)]), [(0, 1), (0, 1), (0, 1), ()], opset)
    )
    for sizes in [(2, 5, [(4, 6), (2, 3)]), (1, 11, [(7, 3), (1, 5)])]:
        assert_agrees(run, model, *inputs(*sizes))


@pytest.mark.parametrize("opset", range(11, 24))
def test_each_opset_gives_a_file_that_runs_or_an_error_that_names_one(opset):
    def call(input, rois, convolution):
        return [convolution(input), ops.nms(rois[:, 1:], rois[:, 1], 0.5)[0]]

    exporters = ["torchscript"] * (opset <= 20) + ["dynamo"] * (
        opset in (11, 17, 18, 21, 23) and TORCH >= (2, 8)
    )
    if not exporters:
        pytest.skip("the dynamo exporter is slow, and takes a few opsets alone")
    for exporter in exporters:
        model = Call(call, convolution=ops.ModulatedDeformConv2dPack(4, 4, 3, padding=1))
        proto = export(exporter, model, map_and_rois(5), [(0, 2, 3), (0,)], opset)
        assert ("DeformConv" in operators(proto)) == (opset >= 19)
        assert ("GridSample" in operators(proto)) == (16 <= proto.opset_import[0].version < 19)
        assert_agrees(in_onnx_runtime(proto), model, *map_and_rois(8, 1, 7, 9))


@needs_dynamo
def test_a_pinned_half_precision_program_that_was_exported_before():
    def detect(input, rois, scores):
        _, kept = ops.nms(rois[:, 1:], scores, 0.3)
        pooled = ops.roi_align(input.half().contiguous(memory_format=torch.channels_last), rois[kept], 2)
        return [pooled.permute(0, 2, 3, 1).view(-1, 16)]

    model, example = Call(detect), (*map_and_rois(20), torch.rand(20))
    with mmops.use_backend("reference"):
        program = torch.export.export(model, example)
    assert_agrees(in_onnx_runtime(export("dynamo", program, example)), model, *example)


def test_a_scripted_module():
    mmops.onnx.register_symbolics()
    layer, example = ops.RoIAlign(2, 0.5), map_and_rois(5)
    run = in_onnx_runtime(export("torchscript", torch.jit.script(layer), example, [(0, 2, 3), (0,)]))
    assert_agrees(run, lambda *tensors: [layer(*tensors)], *map_and_rois(8, 1, 7, 9))


@needs_dynamo
def test_the_table_serves_where_the_exporter_is_not_found(monkeypatch):
    monkeypatch.setattr(mmops.TensorOp, "before_graph", [])
    model, example = Call(lambda *tensors: [ops.roi_align(*tensors, 2)]), map_and_rois(5)
    proto = export("dynamo", model, example, custom_translation_table=mmops.onnx.translations())
    assert_agrees(in_onnx_runtime(proto), model, *example)


@by_both_exporters
def test_the_users_own_translation_is_kept(exporter):
    model, example, options = Call(lambda *tensors: [ops.roi_pool(*tensors, 2)]), map_and_rois(5), {}
    if exporter == "dynamo":
        from onnxscript import opset18

        def own(input, rois, *_):
            return opset18.MaxRoiPool(input, rois, pooled_shape=[2, 2])

        options["custom_translation_table"] = {torch.ops.mmops.roi_pool.default: own}
    else:
        torch.onnx.register_custom_op_symbolic(
            "mmops::roi_pool",
            lambda g, input, rois, *_: g.op("MaxRoiPool", input, rois, pooled_shape_i=[2, 2]),
            1,
        )
    try:
        assert operators(export(exporter, model, example, **options)) == {"MaxRoiPool"}
    finally:
        if exporter == "torchscript":
            torch.onnx.unregister_custom_op_symbolic("mmops::roi_pool", 1)


def scatter(input, rois):
    return ops.dynamic_scatter(rois, rois[:, :3].int(), "max")


REFUSED = [
    ("dynamo", 22, lambda x, rois: ops.roi_align(x, rois, 2), "roi_align can't .* needs opset 21 or earlier"),
    ("dynamo", 20, lambda x, rois: ops.nms(rois[:, 1:].double(), rois[:, 0], 0.5), "nms can't .* float64"),
    (
        "torchscript",
        10,
        lambda x, rois: ops.roi_align(x, rois, 2),
        "roi_align can't .* needs opset 11 or later",
    ),
    ("torchscript", 17, scatter, "dynamic_scatter can't .* needs opset 18 or later, not 17"),
    (
        "torchscript",
        20,
        lambda x, _: ops.convex_iou(x[0, 0, :, :18], x[0, 0, :, :8]),
        "convex_iou can't .* training",
    ),
]


@pytest.mark.parametrize(
    ("exporter", "opset", "function", "message"),
    [pytest.param(*row, marks=[needs_dynamo] * (row[0] == "dynamo"), id=row[3]) for row in REFUSED],
)
def test_a_refusal_names_the_op_and_the_reason(exporter, opset, function, message):
    with pytest.raises(RuntimeError, match=message):
        export(exporter, Call(function), map_and_rois(3), opset=opset)
