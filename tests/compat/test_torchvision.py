"""The torchvision adapter beside stock torchvision. Other tests use that, so it is on only in a block."""

import io
import math
import subprocess
import sys
import warnings
from unittest import mock

import pytest
import torch
import torchvision
from torchvision import ops
from torchvision.models import detection
from torchvision.models.detection.backbone_utils import BackboneWithFPN

from mmops import _versions, use_backend
from mmops._core.registry import get_backend
from mmops.compat import AdapterWarning, _hooks
from mmops.compat import torchvision as adapter
from mmops.compat.torchvision import kernels, takeover
from mmops.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "error::mmops.FallbackWarning")
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
SEEDS = pytest.mark.parametrize("seed", range(4))


def adapted(call):
    """Return what a call gives with the adapter on, and the names of the ops that mmops served."""
    served = set()

    def watched(name, kernel):
        def call(*args):
            if (result := kernel(*args)) is not None:
                served.add(name)
            return result

        call.__wrapped__ = kernel
        return call

    with (
        mock.patch.dict(kernels.BY_OP, {name: watched(name, each) for name, each in kernels.BY_OP.items()}),
        mock.patch.object(kernels, "batched_nms", watched("batched_nms", kernels.batched_nms)),
        takeover.taken_over(ops),
    ):
        return call(), served


def assert_as_stock(call, *served, **tolerances):
    expected, (actual, names) = call(), adapted(call)
    assert names == set(served)
    assert_close(actual, expected, check_stride=True, **tolerances)


def with_gradients(forward, *leaves):
    def call():
        result = forward()
        upstream = torch.arange(result.numel()).view(result.shape).to(result).sin()
        return result, *torch.autograd.grad(result, leaves, upstream)

    return call


@pytest.fixture
def any_size():
    with mock.patch.dict(kernels.FEWEST, dict.fromkeys(kernels.FEWEST, 0)):
        yield


def boxes(count, extent=100.0, side=30.0):
    corners = torch.rand(count, 2) * extent
    return torch.cat([corners, corners + 1 + torch.rand(count, 2) * side], 1)


def maps_and_rois(seed, dtype):
    """The RoIs reach past the maps. Some are inverted, and some have corners that scale to halves."""
    torch.manual_seed(seed)
    maps = torch.randn(2, 19, 11, 14, dtype=dtype)
    maps = maps.contiguous(memory_format=torch.channels_last) if seed % 2 else maps
    corners = boxes(90, 30, 20) - 6
    corners[:20].round_()
    corners[15:25] = corners[15:25].flip(1)
    return maps.requires_grad_(), torch.cat([torch.randint(2, (90, 1)), corners], 1).to(dtype)


@SEEDS
@pytest.mark.parametrize("options", [{}, {"aligned": True}, {"sampling_ratio": 2, "aligned": True}])
def test_roi_align(seed, options, any_size):
    maps, rois = maps_and_rois(seed, torch.float64 if seed == 3 else torch.float32)
    call = with_gradients(lambda: ops.roi_align(maps, rois, (3, 7), 0.5, **options), maps)
    assert_as_stock(call, "roi_align", "_roi_align_backward")


@SEEDS
@DTYPES
def test_roi_pool(seed, dtype, any_size):
    maps, rois = maps_and_rois(seed, dtype)
    maps.detach().round_()[:, 0, :5, :5] = math.nan  # Ties, and pixels that never win.
    call = with_gradients(lambda: ops.roi_pool(maps, rois, (7, 11), 0.5), maps)
    assert_as_stock(call, "roi_pool", "_roi_pool_backward")
    assert_as_stock(
        lambda: torch.ops.torchvision.roi_pool(maps, rois, 0.5, 7, 11), "roi_pool", rtol=0, atol=0
    )


@SEEDS
@DTYPES
@pytest.mark.parametrize("threshold", [0, 0.3, 0.5, 0.7, 1.0])
def test_nms_with_ties_and_overlaps_that_equal_the_threshold(seed, dtype, threshold):
    torch.manual_seed(seed)
    found, scores = boxes(1200, 30, 9).round().to(dtype), torch.randn(1200).round(decimals=1).to(dtype)
    found[5, 0], found[6, 3], found[7], scores[8:11] = math.nan, math.inf, found[7].flip(0), math.nan
    assert_as_stock(lambda: ops.nms(found, scores, threshold), "nms")


def test_a_float32_overlap_is_compared_with_the_threshold_in_float64(any_size):
    found = torch.tensor([[0.0, 0, 10, 1], [0, 0, 3, 1]])  # In float32 their IoU is just over 0.3.
    assert_as_stock(lambda: ops.nms(found, torch.tensor([1.0, 0.5]), 0.3), "nms")


@pytest.mark.parametrize(("count", "served"), [(900, "nms"), (3000, "batched_nms")])
@pytest.mark.parametrize("labels", [torch.int64, torch.int32, torch.float32])
def test_batched_nms(count, served, labels):
    found, scores = boxes(count).round(), torch.rand(count).round(decimals=2)
    classes = torch.randint(-2, 5, (count,)).to(labels)
    served = "nms" if labels.is_floating_point else served
    assert_as_stock(lambda: ops.batched_nms(found, scores, classes, 0.3), served)


@pytest.mark.skipif(not hasattr(torch.ops.torchvision, "box_iou_rotated"), reason="torchvision lacks the op")
@DTYPES
@pytest.mark.parametrize("fmt", ["cxcywhr", "xywhr"])
def test_rotated_box_iou(dtype, fmt):
    first, second = (torch.rand(n, 5, dtype=dtype) * torch.tensor([40, 40, 30, 9, -700]) for n in (70, 50))
    first[0, 0], first[1, 2] = math.nan, 0
    assert_as_stock(lambda: ops.box_iou(first, second, fmt), "box_iou_rotated", atol=1e-4)


@pytest.mark.parametrize("offsets", ["random", "zero", "whole"])
@pytest.mark.parametrize(("modulated", "dtype"), [(True, torch.float32), (False, torch.float64)])
def test_deform_conv2d(offsets, modulated, dtype, any_size):
    """Whole offsets put samples at exactly -1, where torchvision's gradient is not mmcv's."""
    input = torch.randn(2, 12, 7, 9, dtype=dtype).contiguous(memory_format=torch.channels_last)
    weight, bias, mask = (torch.randn(each, dtype=dtype) for each in [(4, 6, 3, 2), (4,), (2, 18, 4, 11)])
    offset = 3 * torch.randn(2, 36, 4, 11, dtype=dtype)
    offset = {"random": offset, "zero": 0 * offset, "whole": offset.round()}[offsets]
    leaves = [each.requires_grad_() for each in (input, offset, weight, *[bias, mask] * modulated)]
    options = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}
    options |= {"bias": bias, "mask": mask} if modulated else {}
    call = with_gradients(lambda: ops.deform_conv2d(input, offset, weight, **options), *leaves)
    assert_as_stock(call, "deform_conv2d", "_deform_conv2d_backward")


def test_autocast_keeps_torchvisions_dtypes(any_size):
    (maps, rois), layer = maps_and_rois(0, torch.float32), ops.DeformConv2d(19, 2, 1)
    offset = torch.randn(2, 2, 11, 14)
    with torch.autocast("cpu", torch.bfloat16):
        assert_as_stock(lambda: ops.roi_align(maps.bfloat16(), rois, 2), "roi_align")
        assert_as_stock(lambda: layer(maps, offset), "deform_conv2d")


def test_small_calls_half_types_and_calls_past_a_limit_stay_with_torchvision():
    maps, rois = maps_and_rois(0, torch.float32)
    assert_as_stock(lambda: ops.nms(rois[:9, 1:], rois[:9, 1], 0.5))
    assert_as_stock(lambda: ops.nms(rois[:, 1:].repeat(9, 1), rois[:, 1].repeat(9), -0.5))
    assert_as_stock(with_gradients(lambda: ops.roi_align(maps, rois[:1], 1), maps))
    assert_as_stock(with_gradients(lambda: ops.roi_pool(maps, rois[:0], 7), maps))
    assert_as_stock(lambda: ops.roi_align(maps.half(), rois.half(), 7))
    assert_as_stock(lambda: ops.roi_align(maps, rois[:2], (1, 1025)))


def test_without_the_cpu_backend_every_call_stays_with_torchvision():
    maps, rois = maps_and_rois(0, torch.float32)
    with mock.patch.object(get_backend("cpu"), "why_unavailable", return_value="numba is not installed"):
        assert_as_stock(lambda: ops.roi_align(maps, rois, 7))
    with use_backend("reference"):
        assert_as_stock(lambda: ops.roi_align(maps, rois, 7))


@pytest.mark.parametrize(
    "call",
    [
        lambda maps, rois: ops.roi_align(maps, rois.double(), 7),
        lambda maps, rois: ops.nms(rois, rois[:, 0], 0.5),
        lambda maps, rois: ops.deform_conv2d(maps, torch.zeros(2, 2, 12, 15), torch.ones(2, 19, 1, 1)),
    ],
)
def test_a_wrong_call_gets_torchvisions_error(call, any_size):
    args, messages = maps_and_rois(0, torch.float32), []
    for run in (lambda: call(*args), lambda: adapted(lambda: call(*args))):
        with pytest.raises(RuntimeError) as caught:
            run()
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


def test_a_batch_index_out_of_range_is_named():
    """torchvision would read past the maps."""
    maps, rois = maps_and_rois(0, torch.float32)
    rois[3, 0] = 2
    with pytest.raises(ValueError, match="rois row 3 has batch index 2"):
        adapted(lambda: ops.roi_align(maps, rois, 7))
    assert_as_stock(lambda: ops.nms(rois[:9, 1:], rois[:9, 1], 0.5))


def test_the_way_in_that_older_torch_has():
    maps, rois = maps_and_rois(0, torch.float32)
    with mock.patch.object(_versions, "TORCH", (2, 5)):
        call = with_gradients(lambda: ops.roi_align(maps, rois, 7), maps)
        assert_as_stock(call, "roi_align", "_roi_align_backward")
        assert_as_stock(with_gradients(lambda: ops.roi_align(maps, rois[:1], 1), maps))
        compiled = torch.compile(lambda: ops.roi_align(maps, rois, 7), backend="aot_eager", fullgraph=True)
        assert adapted(compiled)[1] == {"roi_align"}
        assert adapted(lambda: ops.roi_align(maps.to("meta"), rois.to("meta"), 7).is_meta) == (True, set())


def test_a_compiled_function_reaches_mmops_forward_and_backward():
    (maps, rois), found, scores = maps_and_rois(1, torch.float32), boxes(1500), torch.rand(1500)

    def head(maps):
        kept = ops.batched_nms(found, scores, torch.arange(1500) % 2, 0.5)
        return ops.roi_align(maps, rois, 7).view(90, -1) * scores[kept].sum()

    expected = with_gradients(lambda: head(maps), maps)()
    actual, served = adapted(with_gradients(lambda: torch.compile(head, backend="aot_eager")(maps), maps))
    assert served - {"batched_nms"} <= {"nms", "roi_align", "_roi_align_backward"} and len(served) >= 3
    assert_close(actual, expected)


def test_a_trace_records_torchvisions_op_alone():
    maps, rois = maps_and_rois(0, torch.float32)
    traced, served = adapted(lambda: torch.jit.trace(ops.RoIAlign(7, 0.5, 2), (maps, rois)))
    assert served == {"roi_align"} and "mmops" not in str(traced.inlined_graph)
    assert_close(traced(2 * maps, rois[:50]), ops.roi_align(2 * maps, rois[:50], 7, 0.5, 2))


def detector(kind):
    body = torch.nn.Sequential(*[torch.nn.Conv2d(3 if n == 0 else 16, 16, 3, 2, 1) for n in range(3)])
    backbone = BackboneWithFPN(body, {"1": "0", "2": "1"}, [16, 16], 16)
    anchors = detection.rpn.AnchorGenerator(((16,), (32,), (64,)), ((0.5, 1.0, 2.0),) * 3)
    options = {
        "box_head": detection.faster_rcnn.TwoMLPHead(16 * 49, 32),
        "box_predictor": detection.faster_rcnn.FastRCNNPredictor(32, 4),
    }
    if kind is detection.MaskRCNN:
        options["mask_head"] = detection.mask_rcnn.MaskRCNNHeads(16, [8], 1)
        options["mask_predictor"] = detection.mask_rcnn.MaskRCNNPredictor(8, 8, 4)
    # In float64, no two scores are so close that a rounding could reorder them.
    return kind(backbone, min_size=96, max_size=128, rpn_anchor_generator=anchors, **options).double()


@pytest.fixture
def images():
    return [torch.rand(3, 96, width).double() for width in (128, 100)]


@pytest.mark.parametrize("kind", [detection.FasterRCNN, detection.MaskRCNN])
def test_a_detector_gives_the_same_detections_and_gradients(kind, images):
    model = detector(kind)
    masks = (torch.rand(3, 96, 128) > 0.5).byte()
    targets = [{"boxes": boxes(3, 50).double(), "labels": torch.arange(1, 4), "masks": masks} for _ in images]

    def step():
        torch.manual_seed(1)
        losses = model.train()(images, targets)
        return losses, torch.autograd.grad(sum(losses.values()), list(model.parameters()))

    assert_as_stock(step, "batched_nms", "roi_align", "_roi_align_backward")
    with torch.no_grad():
        assert all(len(each["boxes"]) == 100 for each in model.eval()(images))
        assert_as_stock(lambda: model(images), "batched_nms", "roi_align")


def test_a_scripted_detector_reaches_mmops_and_is_saved_without_it(images):
    model, saved = detector(detection.MaskRCNN).eval(), io.BytesIO()
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*always returns a .Losses, Detections")
        expected = model(images)
        scripted, _ = adapted(lambda: torch.jit.script(model))
        (_, actual), served = adapted(lambda: scripted(images))
    assert served == {"nms", "roi_align"}
    assert_close(actual, expected)
    torch.jit.save(scripted, saved)
    assert "mmops" not in str(torch.jit.load(io.BytesIO(saved.getvalue())).inlined_graph)


@pytest.mark.parametrize(
    "change",
    [
        mock.patch.dict(kernels.BY_OP, roi_pool=lambda input, rois: None),
        mock.patch.object(ops.boxes, "_batched_nms_vanilla", lambda boxes, scores: None),
    ],
    ids=["an op's arguments", "batched_nms"],
)
def test_a_torchvision_that_has_changed_is_left_as_it_was(change):
    maps, rois = maps_and_rois(0, torch.float32)
    with change, mock.patch.object(kernels, "_op_for") as serve:
        with pytest.warns(AdapterWarning, match=f"torchvision {torchvision.__version__[:4]}.* should take"):
            _hooks._apply(adapter._patch, ops)
        ops.roi_align(maps, rois, 7)
    serve.assert_not_called()


WORKER = """
import sys, torch, torchvision
torchvision.ops.roi_align(torch.ones(1, 64, 9, 9), [torch.rand(50, 4)], 7)
assert "mmops.backends.cpu.roi_align" in sys.modules
"""
PARENT = f"""
import subprocess, sys, mmops.compat
mmops.compat.install("torchvision")
assert "torchvision" not in sys.modules
worker = subprocess.Popen([sys.executable, "-c", {WORKER!r}])
import torchvision
mmops.compat.install("TorchVision")
{WORKER}
assert worker.wait() == 0
"""


@pytest.mark.slow
def test_install_is_lazy_may_be_repeated_and_reaches_a_new_process():
    command = [sys.executable, "-W", "error::UserWarning", "-c", PARENT]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert (finished.returncode, finished.stderr) == (0, "")
