"""mmcv's own wrappers, as a project that has copied them runs them on `mmcv._ext`, beside mmops's ops."""

import importlib.util
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import rand, randint, randn

from mmops import ops
from mmops.compat.mmcv.extension import FUNCTIONS
from mmops.testing import assert_close, calls

pytestmark = pytest.mark.usefixtures("installed")


def copied(submodule):
    import mmcv
    from mmengine.registry import MODELS

    path = Path(mmcv.__file__).with_name("ops") / f"{submodule}.py"
    spec = importlib.util.spec_from_file_location(f"mmcv.ops.copy_of_{submodule}", path)
    module = importlib.util.module_from_spec(spec)
    with mock.patch.object(MODELS, "register_module", lambda *_, **__: lambda layer: layer):
        spec.loader.exec_module(module)
    return module


def leaf(*shape):
    return randn(shape, requires_grad=True)


def boxes(count=12):
    corners = rand(count, 2) * 4
    return torch.cat([corners, corners + 1 + rand(count, 2) * 4], 1)


def rois(*more):
    return torch.cat([randint(2, (3, 1)), boxes(3), *more], 1)


def rotated(count):
    return rand(count, 5) * 3 + 1


def squares(count):
    return torch.tensor([0.0, 0, 2, 0, 2, 2, 0, 2]) + rand(count, 1)


# Stride, padding and dilation differ by axis, so that a height taken for a width shows.
STEPS = (2, 1), (1, 2), (1, 2), 2, 2
LEVELS = torch.tensor([[2, 3], [1, 2]]), torch.tensor([0, 6])
CASES = [
    ("ball_query", "ball_query", lambda: (0.1, 0.6, 4, rand(2, 9, 3), rand(2, 5, 3))),
    ("bbox", "bbox_overlaps", lambda: (boxes(), boxes(5), "iof", False, 1)),
    ("box_iou_quadri", "box_iou_quadri", lambda: (squares(3), squares(4))),
    ("box_iou_rotated", "box_iou_rotated", lambda: (rotated(3), rotated(4), "iof", False, False)),
    ("deform_conv", "deform_conv2d", lambda: (leaf(2, 4, 6, 5), leaf(2, 24, 3, 7), leaf(6, 2, 3, 2), *STEPS)),
    ("deform_roi_pool", "deform_roi_pool", lambda: (leaf(2, 3, 6, 5), rois(), None, (2, 3), 0.5)),
    ("deform_roi_pool", "deform_roi_pool", lambda: (leaf(2, 3, 6, 5), rois(), leaf(3, 2, 2, 3), (2, 3))),
    ("focal_loss", "sigmoid_focal_loss", lambda: (leaf(5, 3), randint(4, (5,)))),
    ("focal_loss", "sigmoid_focal_loss", lambda: (leaf(5, 3), randint(3, (5,)), 1, 0.4, rand(3), "none")),
    ("gather_points", "gather_points", lambda: (leaf(2, 3, 5), randint(5, (2, 7)).int())),
    ("group_points", "grouping_operation", lambda: (leaf(2, 3, 5), randint(5, (2, 7, 4)).int())),
    (
        "modulated_deform_conv",
        "modulated_deform_conv2d",
        lambda: (leaf(2, 4, 6, 5), leaf(2, 24, 3, 7), leaf(2, 12, 3, 7), leaf(6, 2, 3, 2), leaf(6), *STEPS),
    ),
    (
        "modulated_deform_conv",
        "modulated_deform_conv2d",
        lambda: (leaf(2, 4, 4, 4), leaf(2, 18, 3, 3), leaf(2, 9, 3, 3), leaf(6, 4, 3, 3)),
    ),
    (
        "multi_scale_deform_attn",
        "MultiScaleDeformableAttnFunction",
        lambda: (leaf(2, 8, 2, 3), *LEVELS, rand(2, 5, 2, 2, 3, 2).requires_grad_(), leaf(2, 5, 2, 2, 3), 64),
    ),
    ("nms", "nms", lambda: (boxes(), rand(12), 0.3, 1, 0.1, 5)),
    ("nms", "nms_rotated", lambda: (rotated(9), rand(9), 0.2, randint(2, (9,)))),
    ("nms", "soft_nms", lambda: (boxes(), rand(12), 0.3, 0.4, 0.1, "gaussian")),
    ("points_in_boxes", "points_in_boxes_cpu", lambda: (rand(2, 9, 3) + 0.5, rand(2, 4, 7) + 0.5)),
    ("roi_align", "roi_align", lambda: (leaf(2, 3, 6, 5), rois(), (2, 3), 0.5, -1, "avg", False)),
    ("roi_align_rotated", "roi_align_rotated", lambda: (leaf(2, 3, 6, 5), rois(rand(3, 1)), (2, 3), 0.5, 2)),
    ("roi_align_rotated", "roi_align_rotated", lambda: (leaf(2, 3, 6, 5), rois()[:0, [0] * 6], 2, 0.5)),
    ("three_interpolate", "three_interpolate", lambda: (leaf(2, 4, 5), randint(5, (2, 7, 3)), rand(2, 7, 3))),
    ("three_nn", "three_nn", lambda: (rand(2, 7, 3), rand(2, 5, 3))),
]


@pytest.mark.parametrize(("submodule", "name", "make"), CASES, ids=[case[1] for case in CASES])
def test_results_and_gradients(submodule, name, make):
    torch.manual_seed(0)
    args, outcomes = make(), []
    leaves = [each for each in calls.tensors_in(args) if each.requires_grad]
    for function in (getattr(copied(submodule), name), getattr(ops, name)):
        results = calls.tensors_in(getattr(function, "apply", function)(*args))
        outcomes.append(
            [*results, *(torch.autograd.grad(results[0].square().sum(), leaves) if leaves else ())]
        )
    assert_close(*outcomes)


def test_the_functions_whose_wrappers_insist_on_a_gpu():
    extension = sys.modules["mmcv._ext"]
    xyz, centres, cuboids = rand(2, 9, 3), rand(2, 5, 3), rand(2, 4, 7)
    indices, squares = torch.zeros(2, 5, 4, dtype=torch.int32), torch.zeros(2, 5, 4)
    extension.knn_forward(xyz, centres, indices, squares, b=2, n=9, m=5, nsample=4)
    nearest = torch.cdist(centres, xyz).square().topk(4, largest=False)
    assert_close([squares, indices.long()], list(nearest))
    sampled = torch.zeros(2, 2, 5, dtype=torch.int32)
    extension.furthest_point_sampling_forward(xyz, torch.zeros(2, 9), sampled[0], b=2, n=9, m=5)
    distances = torch.cdist(xyz, xyz)
    extension.furthest_point_sampling_with_dist_forward(distances, torch.zeros(2, 9), sampled[1], 2, 9, 5)
    assert_close(sampled, ops.furthest_point_sample(xyz, 5).expand(2, 2, 5))
    first, each = torch.zeros(2, 9, dtype=torch.int32), torch.zeros(2, 9, 4, dtype=torch.int32)
    extension.points_in_boxes_part_forward(cuboids, xyz, first)
    extension.points_in_boxes_all_forward(cuboids, xyz, each)
    assert_close(
        [first, each], [ops.points_in_boxes_part(xyz, cuboids), ops.points_in_boxes_all(xyz, cuboids)]
    )


def test_attention_at_the_centre_of_a_map():
    from mmcv.utils import ext_loader

    extension = ext_loader.load_ext("_ext", ["ms_deform_attn_backward", "ms_deform_attn_forward"])
    levels, value = (torch.tensor([[2, 2]]), torch.tensor([0])), torch.arange(4.0).view(1, 4, 1, 1)
    samples = torch.full((1, 1, 1, 1, 1, 2), 0.5), torch.ones(1, 1, 1, 1, 1)
    assert extension.ms_deform_attn_forward(value, *levels, *samples, im2col_step=64).item() == 1.5


def test_maxima_are_refused_since_their_places_are_not_kept():
    with pytest.raises(NotImplementedError, match="only with pool_mode 1"):
        copied("roi_align").roi_align(leaf(2, 3, 6, 5), rois(), 2, 1.0, 0, "max")


def test_every_function_is_one_of_mmcvs():
    import mmcv

    bindings = (Path(mmcv.__file__).parent / "ops/csrc/pytorch/pybind.cpp").read_text()
    assert [name for name in FUNCTIONS if f'm.def("{name}"' not in bindings] == []
