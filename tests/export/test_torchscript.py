"""`torch.jit.script` and `torch.fx.symbolic_trace`, for what torchvision has too."""

import inspect
import io
import pickle
from typing import Any

import pytest
import torch
import torchvision
from torch import Tensor, nn, randn

from mmops import ops
from mmops._core.registry import get_op
from mmops.ops import batched_nms, nms, roi_align
from mmops.testing import assert_close
from mmops.testing.sample import Make, inputs_of
from tests.export.models import randomised, rois
from tests.export.test_copies import CASES

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")

FUNCTIONS = [
    "bbox_overlaps",
    "box_iou_rotated",
    "deform_conv2d",
    "modulated_deform_conv2d",
    "nms",
    "pyramid_roi_align",
    "roi_align",
    "roi_pool",
    "sigmoid_focal_loss",
]
MODULES = [
    "DeformConv2d",
    "DeformConv2dPack",
    "ModulatedDeformConv2d",
    "ModulatedDeformConv2dPack",
    "RoIAlign",
    "RoIPool",
    "SigmoidFocalLoss",
]


def scripted(target):
    saved = io.BytesIO()
    torch.jit.save(torch.jit.script(target), saved)
    return torch.jit.load(io.BytesIO(saved.getvalue()))


def graphed(target):
    return pickle.loads(pickle.dumps(torch.fx.symbolic_trace(target)))


both_ways = pytest.mark.parametrize("record", [scripted, graphed])


@both_ways
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_gives_eagers_result_for_each_sample(name, record):
    function = getattr(ops, name)
    recorded = (
        graphed(function) if record is graphed else torch.jit.script(function)
    )  # Saving drops defaults.
    for sample in inputs_of(name).build_samples(Make("cpu", torch.float32)).values():
        if not sample.large and not sample.host_raises:
            assert_close(recorded(*sample.args, **sample.kwargs), function(*sample.args, **sample.kwargs))


@pytest.mark.parametrize("name", [*FUNCTIONS, "batched_nms"])
def test_a_twin_has_the_functions_arguments(name):
    def defaults(function):
        return [(key, each.default) for key, each in inspect.signature(function).parameters.items()]

    function = get_op(name).public
    assert defaults(function.__prepare_scriptable__()) == defaults(function)


@both_ways
@pytest.mark.parametrize("name", MODULES)
def test_a_module_gives_eagers_result_and_gradients(name, record):
    arguments, make_inputs = CASES[name]
    module = randomised(getattr(ops, name)(*arguments))
    maps = randn(2, 9, 4, 4, requires_grad=True)
    inputs, outcomes = make_inputs(maps), []
    for each in (module, record(module)):
        output = each(*inputs)
        weights = [parameter for _, parameter in sorted(each.named_parameters())]
        outcomes.append([output, *torch.autograd.grad(output.square().sum(), [maps, *weights])])
    assert_close(*outcomes)


class Head(nn.Module):
    config: dict[str, Any]

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(randomised(ops.ModulatedDeformConv2dPack(3, 4, 3, padding=1, bias=False)))
        self.loss = ops.SigmoidFocalLoss(2, 0.25, torch.rand(4), "none")
        self.config = {"type": "nms", "iou_threshold": 0.2, "max_num": 9, "class_agnostic": False}

    def forward(self, maps: Tensor, rois: Tensor, scores: Tensor, labels: Tensor):
        boxes = rois[:, 1:]
        _, kept = nms(boxes, scores, 0.7, max_num=20)
        pooled = roi_align(self.stem(maps), rois[kept], 1, spatial_scale=0.25).flatten(1)
        return [
            self.loss(pooled, labels[kept]),
            ops.roi_pool(maps, rois, (2, 3)),
            batched_nms(boxes, scores, labels, self.config)[0],
            batched_nms(boxes, scores, labels, None)[0],
            batched_nms(boxes, scores, labels, {"iou_thr": 0.1}, class_agnostic=True)[0],
            batched_nms(boxes, scores, labels, dict(type="nms", iou_threshold=0.1))[0],  # noqa: C408
            batched_nms(boxes, scores, labels, {"type": "nms", "iou_threshold": 0.1, "max_num": 2})[0],
        ]


@both_ways
def test_a_model_that_calls_them_runs_at_any_size(record):
    head = Head()
    recorded = record(head)
    for count in (30, 7, 0):
        inputs = randn(2, 3, 8 + count, 8), rois(count), torch.rand(count), torch.arange(count) % 3
        assert_close(recorded(*inputs), head(*inputs))


@both_ways
def test_multi_scale_roi_align_gives_torchvisions_result(record):
    arguments = ["a", "b", "c"], (3, 2), 2
    module = ops.MultiScaleRoIAlign(*arguments)
    recorded, theirs = record(module), torchvision.ops.MultiScaleRoIAlign(*arguments)
    for side in (256, 400):
        levels = {name: randn(2, 3, side >> n, side >> n) for n, name in enumerate("abcd", 2)}
        boxes = [torch.tensor([[1.0, 2, 30, 40], [0, 0, 250, 240]]), torch.tensor([[9.0, 5, 150, 140]])]
        inputs = levels, boxes, [(side, side)] * 2
        assert_close(recorded(*inputs), theirs(*inputs), rtol=1e-4, atol=1e-4)
    assert module.scales is None


def test_torchvisions_detector_scripts_with_multi_scale_roi_align():
    build = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn
    model = build(weights=None, weights_backbone=None, box_score_thresh=0.0).eval()
    model.roi_heads.box_roi_pool = ops.MultiScaleRoIAlign(["0", "1", "2", "3"], 7, 2)
    script, images = torch.jit.script(model), [torch.rand(3, 64, 64)]
    with torch.no_grad(), pytest.warns(UserWarning, match="always returns"):
        (found,), (expected,) = script(images)[1], model(images)
    assert len(found["scores"]) > 0
    assert_close(found["scores"], expected["scores"])


def test_an_fx_graph_can_be_scripted_in_turn():
    pack, maps = nn.Sequential(randomised(ops.DeformConv2dPack(3, 4, 3))), randn(1, 3, 5, 5)
    assert_close(torch.jit.script(torch.fx.symbolic_trace(pack))(maps), pack(maps))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"type": "soft_nms"}, "must be 'nms', got soft_nms"),
        ({"threshold": 0.5}, "has no option threshold"),
        ({"type": "nms"}, "must have iou_threshold"),
        ({"iou_threshold": -1.0}, "iou_threshold must be at least 0"),
    ],
)
def test_a_scripted_call_names_a_wrong_option(config, message):
    def suppress(boxes: Tensor, config: dict[str, Any]):
        return batched_nms(boxes, boxes[:, 0], boxes[:, 0], config)

    with pytest.raises((torch.jit.Error, RuntimeError), match=message):
        torch.jit.script(suppress)(torch.rand(3, 4), config)
