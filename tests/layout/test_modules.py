"""Modules and plain-torch functions take tagged input. The conformance suite covers the registered ops."""

import functools
import re

import pytest
import torch
from torch import nn

import mmops
from mmops import convert, ops
from mmops._core import registry
from mmops.layout import LayoutTensor
from mmops.testing import assert_close
from mmops.testing.conformance import cases

ROIS = torch.tensor([[0, 0.5, 1, 5, 4], [1, 2, 0, 6, 5.5]])
ROTATED_ROIS = torch.tensor([[1, 3, 3, 4, 2, 0.3]])
MAPS = torch.rand(2, 8, 6, 7, generator=torch.Generator().manual_seed(0))


def filled(*shape):
    return torch.linspace(0, 1, torch.Size(shape).numel()).view(shape)


# Each takes `MAPS`, and then these arguments.
ON_MAPS = {
    "FusedBiasLeakyReLU": lambda: (ops.FusedBiasLeakyReLU(MAPS.shape[1]),),
    "RoIAlign": lambda: (ops.RoIAlign(2), ROIS),
    "RoIPool": lambda: (ops.RoIPool(2), ROIS),
    "PrRoIPool": lambda: (ops.PrRoIPool(2), ROIS),
    "BezierAlign": lambda: (ops.BezierAlign(2, 5.0, 0), filled(1, 17)),
    "SimpleRoIAlign": lambda: (ops.SimpleRoIAlign(2, 1.0), ROIS),
    "RiRoIAlignRotated": lambda: (ops.RiRoIAlignRotated(2, 1.0), ROTATED_ROIS),
    "RoIAlignRotated": lambda: (ops.RoIAlignRotated(2, 1.0), ROTATED_ROIS),
    "DeformRoIPool": lambda: (ops.DeformRoIPool(2), ROIS),
    "DeformRoIPoolPack": lambda: (ops.DeformRoIPoolPack(2, 8, 4), ROIS),
    "ModulatedDeformRoIPoolPack": lambda: (ops.ModulatedDeformRoIPoolPack(2, 8, 4), ROIS),
    "DeformConv2d": lambda: (ops.DeformConv2d(8, 3, 1), filled(2, 2, 6, 7)),
    "DeformConv2dPack": lambda: (ops.DeformConv2dPack(8, 3, 3),),
    "ModulatedDeformConv2d": lambda: (
        ops.ModulatedDeformConv2d(8, 3, 1),
        filled(2, 2, 6, 7),
        filled(2, 1, 6, 7),
    ),
    "ModulatedDeformConv2dPack": lambda: (ops.ModulatedDeformConv2dPack(8, 3, 3),),
    "SAConv2d": lambda: (ops.SAConv2d(8, 3, 3, padding=1),),
    "MaskedConv2d": lambda: (ops.MaskedConv2d(8, 3, 1), filled(2, 6, 7).round()),
    "masked_conv2d": lambda: (ops.masked_conv2d, filled(2, 6, 7).round(), filled(3, 8, 1, 1), filled(3)),
    "CARAFE": lambda: (ops.CARAFE(1, 1, 2), filled(2, 1, 12, 14)),
    "CARAFENaive": lambda: (ops.CARAFENaive(1, 1, 2), filled(2, 1, 12, 14)),
    "CARAFEPack": lambda: (ops.CARAFEPack(8, 2, compressed_channels=2),),
    "CornerPool": lambda: (ops.CornerPool("left"),),
    "CrissCrossAttention": lambda: (ops.CrissCrossAttention(8),),
    "PSAMask": lambda: (ops.PSAMask("collect", (1, 1)),),
    "SumCell": lambda: (ops.SumCell(8, 8), filled(2, 8, 6, 7)),
    "ConcatCell": lambda: (ops.ConcatCell(8, 8), filled(2, 8, 6, 7)),
    "GlobalPoolingCell": lambda: (ops.GlobalPoolingCell(8, 8), filled(2, 8, 6, 7)),
    "SyncBatchNorm": lambda: (ops.SyncBatchNorm(8),),
}


@pytest.fixture(autouse=True)
def reference():
    with mmops.use_backend("reference"):
        yield


@pytest.mark.parametrize("name", ON_MAPS)
def test_nhwc_in_gives_nhwc_out(name):
    call, *rest = ON_MAPS[name]()
    maps = LayoutTensor(MAPS[:, :1] if name == "PSAMask" else MAPS, "NCHW")
    expected = convert(LayoutTensor(call(maps.data, *rest), "NCHW"), layout="NHWC")
    assert_close(call(convert(maps, layout="NHWC"), *rest), expected)


def test_no_module_is_left_out():
    members = {name: getattr(ops, name) for name in ops.__all__}
    modules = {
        name for name, each in members.items() if isinstance(each, type) and issubclass(each, nn.Module)
    }
    below = {"MultiScaleDeformableAttention", "SigmoidFocalLoss", "SoftmaxFocalLoss"}
    on_clouds = {name for name in modules if re.search("Point|Group|Voxel|Scatter|Sparse|SubM|3d", name)}
    modules.remove("MultiScaleRoIAlign")  # It takes a dict of maps, and is tested with its op.
    not_maps = {"BaseMergeCell", "BorderAlign", "Correlation", "DCNv3", "DCNv4", "TINShift"}
    assert modules - ON_MAPS.keys() - on_clouds - not_maps == below


@pytest.mark.parametrize("loss", ["SigmoidFocalLoss", "SoftmaxFocalLoss"])
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_losses_find_the_classes(loss, reduction):
    module, logits, target = getattr(ops, loss)(2.0, 0.25, reduction=reduction), filled(3, 4), torch.arange(3)
    expected = module(logits, target)
    expected = LayoutTensor(expected.t(), ["", "N", "CN"][expected.dim()])
    assert_close(module(LayoutTensor(logits.t(), "CN"), target), expected)


@pytest.mark.parametrize("batch_first", [False, True])
def test_attention_finds_the_samples(batch_first):
    module = ops.MultiScaleDeformableAttention(8, 2, 1, 2, batch_first=batch_first).eval()
    own, other = ("N?C", "?NC") if batch_first else ("?NC", "N?C")
    query = convert(LayoutTensor(filled(2, 6, 8), "N?C"), layout=own)
    options = {"reference_points": filled(2, 6, 1, 2), "spatial_shapes": torch.tensor([[2, 3]])}
    expected = convert(LayoutTensor(module(query.data, **options), own), layout=other)
    assert_close(module(convert(query, layout=other), **options), expected)


def test_point_sample_keeps_channels_last():
    points = filled(2, 5, 2)
    result = ops.point_sample(convert(LayoutTensor(MAPS, "NCHW"), layout="NHWC"), points)
    assert_close(convert(result, layout="NC?").data, ops.point_sample(MAPS, points))
    assert result.layout == "N?C"


def test_functions_built_on_other_ops_tag_their_results():
    boxes = torch.tensor([[[0, 0, 0, 2, 3, 1, 0.2]]])
    assert ops.diff_iou_rotated_3d(LayoutTensor(boxes, "???"), boxes).layout == "??"
    points = LayoutTensor(filled(2, 3, 2), "???")
    assert ops.rel_roi_point_to_rel_img_point(ROIS, points, (6, 7)).layout == "???"


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda result: result.data, "result 0 has no layout"),
        (lambda result: LayoutTensor(result.data, "NCHW"), "shape"),
        (lambda result: LayoutTensor(result.data, "????"), "shape|states layout"),
    ],
)
def test_the_suite_notices_a_lost_layout(spoil, message, monkeypatch):
    @functools.wraps(ops.roi_align)
    def spoilt(*args, **kwargs):
        result = ops.roi_align(*args, **kwargs)
        return spoil(result) if isinstance(result, LayoutTensor) else result

    monkeypatch.setattr(registry.get_op("roi_align"), "public", spoilt)
    case = next(each for each in cases(["reference"], ["roi_align"]) if each.check.__name__ == "layouts")
    with pytest.raises(AssertionError, match=message):
        case.run()
