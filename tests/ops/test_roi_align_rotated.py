import itertools
import math
import random

import pytest
import torch
import torchvision

import mmops
from mmops.ops import RoIAlignRotated, roi_align_rotated
from mmops.testing import assert_close
from tests.ops.polygons import with_hostile_values

both_backends = pytest.mark.parametrize("backend", ["cpu", "reference"])


def by_loops(input, rois, size, scale, ratio, aligned, clockwise):
    """Every sample, with no skipping. A point is the complex number x + iy."""
    height, width = input.shape[2:]
    result = input.new_zeros(len(rois), input.shape[1], *size)
    for roi, (image, cx, cy, w, h, angle) in enumerate(rois.tolist()):
        centre = complex(cx, cy) * scale - (0.5 + 0.5j) * aligned
        w, h = (side * scale if aligned else max(side * scale, 1) for side in (w, h))
        turn = complex(math.cos(angle), math.sin(angle) * (1 if clockwise else -1))
        rows, columns = (
            size[0] * (ratio or math.ceil(h / size[0])),
            size[1] * (ratio or math.ceil(w / size[1])),
        )
        weights = input.new_zeros(*size, height, width).numpy()
        for row, column in itertools.product(range(rows), range(columns)):
            point = centre + turn * complex(
                w * ((column + 0.5) / columns - 0.5), h * ((row + 0.5) / rows - 0.5)
            )
            if -1 <= point.imag <= height and -1 <= point.real <= width:
                y, x = min(max(point.imag, 0), height - 1), min(max(point.real, 0), width - 1)
                bin = weights[row * size[0] // rows, column * size[1] // columns]
                for i, j in itertools.product({math.floor(y), math.ceil(y)}, {math.floor(x), math.ceil(x)}):
                    bin[i, j] += (1 - abs(y - i)) * (1 - abs(x - j)) * size[0] * size[1] / (rows * columns)
        result[roi] = torch.einsum("chw,ijhw->cij", input[int(image)], torch.from_numpy(weights))
    return result


def draw(seed, dtype=torch.float64, largest_side=14):
    choose = random.Random(seed)
    generator = torch.Generator().manual_seed(seed)
    shape = (
        choose.randint(1, 3),
        choose.choice([1, 5, 17, 130]),
        *(choose.randint(1, largest_side) for _ in "hw"),
    )
    scale, reach = choose.choice([1.0, 0.25]), max(shape[2:])
    rois = torch.rand(6, 6, dtype=dtype, generator=generator)
    rois[:, 0] = (rois[:, 0] * shape[0]).floor()
    rois[:, 1:3] = (rois[:, 1:3] * 1.6 - 0.3) * reach / scale
    rois[:, 3:5] = (rois[:, 3:5] ** 3 * 6 - 0.02) * reach / scale
    rois[:, 5] = rois[:, 5] * 14 - 7
    input = torch.randn(shape, dtype=dtype, generator=generator)
    input = input.contiguous(memory_format=choose.choice([torch.contiguous_format, torch.channels_last]))
    size, flags = (choose.randint(1, 5), choose.randint(1, 5)), (choose.random() < 0.5 for _ in range(2))
    return input, rois, size, scale, choose.choice([0, 0, 1, 3]), *flags


def with_gradient(function, input, *args):
    input = input.detach().requires_grad_()
    result = function(input, *args)
    upstream = torch.randn(result.shape, dtype=result.dtype, generator=torch.Generator().manual_seed(0))
    return result, torch.autograd.grad(result, input, upstream)[0]


@pytest.mark.parametrize("seed", range(12))
def test_equals_plain_loops(seed):
    expected = with_gradient(by_loops, *draw(seed))
    for backend in ("cpu", "reference"):
        with mmops.use_backend(backend):
            assert_close(with_gradient(roi_align_rotated, *draw(seed)), expected)


@pytest.mark.parametrize("seed", range(12))
def test_cpu_equals_reference_with_hostile_values(seed):
    input, rois, *options = draw(seed, torch.float32, largest_side=40)
    rois = rois.repeat(3, 1)
    rois[:, 1:] = with_hostile_values(rois[:, 1:], seed)
    with mmops.use_backend("reference"):
        expected = with_gradient(roi_align_rotated, input, rois, *options)
    assert_close(with_gradient(roi_align_rotated, input, rois, *options), expected)


@both_backends
@pytest.mark.parametrize("ratio", [0, 2])
def test_with_no_angle_it_is_torchvisions_roi_align(backend, ratio):
    """The map is large enough for the CPU kernel to stage only the pixels that it needs."""
    input = torch.randn(2, 8, 70, 90, generator=torch.Generator().manual_seed(0))
    corners = torch.tensor([[1, 20.5, 30, 85, 61], [0, 150, 100, 190, 150]])
    rois = torch.cat([corners[:, :1], torchvision.ops.box_convert(corners[:, 1:], "xyxy", "cxcywh")], dim=1)
    with mmops.use_backend(backend):
        result = roi_align_rotated(input, torch.nn.functional.pad(rois, (0, 1)), (3, 4), 0.5, ratio)
    assert_close(result, torchvision.ops.roi_align(input, corners, (3, 4), 0.5, ratio, aligned=True))


def test_cpu_stages_all_that_a_long_turned_roi_reaches():
    input = torch.randn(1, 4, 100, 200, generator=torch.Generator().manual_seed(1))
    for roi in ([0, 100, 50, 90, 2, 1.5], [0, 100, 50, 70, 70, 0.8]):
        args = torch.tensor([roi]), 7, 1.0
        expected = roi_align_rotated(input.contiguous(memory_format=torch.channels_last), *args)
        assert_close(roi_align_rotated(input, *args), expected)


def test_reference_sums_a_bin_across_chunks(monkeypatch):
    expected = with_gradient(roi_align_rotated, *draw(3))
    monkeypatch.setattr("mmops.backends.reference._chunks.CHUNK_ELEMENTS", 3000)
    with mmops.use_backend("reference"):
        assert_close(with_gradient(roi_align_rotated, *draw(3)), expected)


def test_module_takes_mmcvs_older_keywords():
    input, rois = draw(0)[:2]
    module = RoIAlignRotated(out_size=3, spatial_scale=0.5, sample_num=2, clockwise=True)
    assert torch.equal(module(input, rois), roi_align_rotated(input, rois, 3, 0.5, 2, True, True))
    assert module(input, rois[:0]).shape == (0, input.shape[1], 3, 3)
    assert "output_size=(3, 3), spatial_scale=0.5, sampling_ratio=2" in repr(module)
    with pytest.raises(TypeError, match="out_size is an older name of output_size"):
        RoIAlignRotated(out_size=3, output_size=3, spatial_scale=1)
