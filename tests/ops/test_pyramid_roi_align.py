"""Pooling over a pyramid, against torchvision and against pooling each RoI alone."""

import math
import random

import pytest
import torch
import torchvision

import mmops
from mmops.layout import LayoutTensor
from mmops.ops import MultiScaleRoIAlign, deform_roi_pool, pyramid_roi_align, roi_align
from mmops.testing import assert_close

IMAGE_SHAPES = [(500, 610), (512, 480)]


def pyramid(strides, channels=3):
    sizes = [(math.ceil(512 / stride), math.ceil(640 / stride)) for stride in strides]
    return {str(n): torch.randn(2, channels, *size, requires_grad=True) for n, size in enumerate(sizes)}


def boxes_of_all_sizes(count):
    """Random ones, and those at which the level changes: exactly, a rounding below, and clearly below."""
    corners, sides = torch.rand(count, 2) * 200, 2 ** (torch.rand(count, 2) * 7 + 3)
    edges = [[0, 0, side * share, side] for side in (56, 112, 224, 448) for share in (1, 1 - 1e-7, 1 - 1e-5)]
    return torch.cat([torch.cat([corners, corners + sides], dim=1), torch.tensor(edges)])


@pytest.mark.parametrize(
    ("strides", "names", "ratio", "options"),
    [
        ((4, 8, 16, 32, 64), "0123", 2, {}),
        ((4, 8, 16, 32), "123", -1, {"canonical_scale": 112, "canonical_level": 3}),
        ((32, 32, 64), "01", 2, {}),  # MobileNet's detectors.
        ((16,), "0", 0, {}),
    ],
)
def test_the_module_is_torchvisions(host_backend, strides, names, ratio, options):
    torch.manual_seed(0)
    levels, boxes = pyramid(strides), [boxes_of_all_sizes(20), boxes_of_all_sizes(5)]
    results = [
        kind(list(names), (3, 2), ratio, **options)(levels, boxes, IMAGE_SHAPES)
        for kind in (MultiScaleRoIAlign, torchvision.ops.MultiScaleRoIAlign)
    ]
    assert_close(*results, rtol=1e-4, atol=1e-4)
    upstream, used = torch.randn_like(results[0]), [levels[name] for name in names]
    assert_close(*(torch.autograd.grad(each, used, upstream) for each in results), rtol=1e-4, atol=1e-4)


def test_the_module_takes_offsets_and_images_without_boxes():
    levels, boxes = pyramid((8, 16)), [torch.zeros(0, 4), torch.tensor([[20.0, 30, 90, 110]])]
    module = MultiScaleRoIAlign(["0", "1"], 2, 2, gamma=0.5)
    moved = module(
        levels, boxes, IMAGE_SHAPES, torch.tensor([1.0, -0.25]).view(1, 2, 1, 1).repeat(1, 1, 2, 2)
    )
    expected = torchvision.ops.roi_align(levels["0"], torch.tensor([[1.0, 55, 20, 125, 100]]), 2, 1 / 8, 2)
    assert_close(moved, expected, rtol=1e-4, atol=1e-5)
    assert module(levels, [boxes[0]] * 2, IMAGE_SHAPES).shape == (0, 3, 2, 2)


def test_the_module_names_what_is_wrong():
    levels, boxes, module = pyramid((8, 16)), [torch.ones(1, 4)], MultiScaleRoIAlign(["0", "1"], 2, 2)
    with pytest.raises(ValueError, match=r"featmap_names \['0', '1'\], got \['p2'\]"):
        module({"p2": levels["0"]}, boxes, IMAGE_SHAPES)
    with pytest.raises(ValueError, match="image_shapes must have"):
        module(levels, boxes, [])
    with pytest.raises(TypeError, match="boxes must be a list of tensors"):
        module(levels, boxes[0], IMAGE_SHAPES)
    with pytest.raises(ValueError, match=r"boxes\[0\] must have shape \(K, 4\), got \(1, 5\)"):
        module(levels, [torch.ones(1, 5)], IMAGE_SHAPES)


def test_tagged_levels_give_a_tagged_result():
    levels, boxes = pyramid((8, 16)), [boxes_of_all_sizes(2)] * 2
    tagged = {name: LayoutTensor(each.permute(0, 2, 3, 1), "NHWC") for name, each in levels.items()}
    result, plain = (MultiScaleRoIAlign(["0", "1"], 2, 2)(x, boxes, IMAGE_SHAPES) for x in (tagged, levels))
    assert_close(result, LayoutTensor(plain.permute(0, 2, 3, 1), "NHWC"))


def test_the_module_compiles_into_one_graph():
    levels, boxes = pyramid((8, 16)), [boxes_of_all_sizes(2)] * 2
    compiled = torch.compile(MultiScaleRoIAlign(["0", "1"], 2, 2), fullgraph=True, backend="aot_eager")
    expected = MultiScaleRoIAlign(["0", "1"], 2, 2)(levels, boxes, IMAGE_SHAPES)
    assert_close(compiled(levels, boxes, IMAGE_SHAPES), expected)


@pytest.mark.parametrize("seed", range(24))
def test_each_roi_is_pooled_as_if_alone_on_its_level(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    images, channels, count = draw.randint(1, 3), draw.choice([1, 17, 70, 150]), draw.choice([1, 3, 24])
    strides = sorted(draw.sample([1, 2, 3, 4, 8, 16], draw.randint(1, 6)))
    formats = [draw.choice([torch.contiguous_format, torch.channels_last]) for _ in strides]
    levels = [
        torch.randn(images, channels, 60 // stride, 75 // stride).to(memory_format=each).requires_grad_()
        for stride, each in zip(strides, formats, strict=True)
    ]
    corners, sides = torch.rand(count, 2) * 70 - 10, 2 ** (torch.rand(count, 2) * 6)
    rois = torch.cat([torch.randint(images, (count, 1)), corners, corners + sides], dim=1)
    size, ratio, aligned = (draw.randint(1, 8), draw.randint(1, 8)), draw.choice([0, 2]), seed % 3 > 0
    offset = torch.randn(count, 2, *size, requires_grad=True) if seed % 3 == 1 else None
    min_sizes = sorted(draw.uniform(0, 30) for _ in strides[1:])

    def alone(number):
        level = sum(math.sqrt(sides[number].prod()) >= each for each in min_sizes)
        input, roi, scale = levels[level], rois[number, None], 1 / strides[level]
        if offset is None:
            return roi_align(input, roi, size, scale, ratio, "avg", aligned)
        return deform_roi_pool(input, roi, offset[number, None], size, scale, ratio, 0.2)

    with mmops.use_backend("cpu"):
        scales = [1 / stride for stride in strides]
        actual = pyramid_roi_align(levels, rois, size, scales, ratio, aligned, offset, 0.2, min_sizes)
    with mmops.use_backend("reference"):
        expected = torch.cat([alone(number) for number in range(count)])
    assert_close(actual, expected)
    assert actual.is_contiguous(memory_format=formats[0])
    upstream, leaves = torch.randn_like(expected), [*levels, *[offset] * (offset is not None)]
    wanted = torch.autograd.grad(expected, leaves, upstream, materialize_grads=True)
    assert_close(torch.autograd.grad(actual, leaves, upstream), wanted)
