import math

import numpy as np
import pytest
import torch
from torchvision.ops import box_iou

import mmops
from mmops.layout import Batch, LayoutTensor
from mmops.ops import ssd_random_crop
from mmops.testing import assert_close

HEIGHT, WIDTH = 60, 90
# Each pixel holds its own row and column, so that a crop tells where it came from.
IMAGE = torch.stack(torch.meshgrid(torch.arange(HEIGHT), torch.arange(WIDTH), indexing="ij"), dim=-1)
BOXES = torch.tensor([[0.11, 0.12, 0.52, 0.63], [0.41, 0.32, 1.02, 0.93], [0.81, 0.02, 0.96, 0.23]])
LABELS = torch.tensor([7, 8, 9])


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def window_of(patch):
    (top, left), (height, width) = patch[0, 0].tolist(), patch.shape[:2]
    assert torch.equal(patch, IMAGE[top : top + height, left : left + width])
    return left / WIDTH, top / HEIGHT, (left + width) / WIDTH, (top + height) / HEIGHT


def test_patches_and_boxes_follow_the_paper():
    windows = []
    for seed in range(300):
        patch, boxes, labels = ssd_random_crop(IMAGE, BOXES, LABELS, seeded(seed))
        x1, y1, x2, y2 = window = window_of(patch)
        assert 0.5 <= patch.shape[0] / patch.shape[1] <= 2 and (x2 - x1) * (y2 - y1) > 0.0999
        expected = {}
        for (a, b, c, d), label in zip(BOXES.tolist(), LABELS.tolist(), strict=True):
            if x1 <= (a + c) / 2 <= x2 and y1 <= (b + d) / 2 <= y2:
                a, b, c, d = max(a, x1) - x1, max(b, y1) - y1, min(c, x2) - x1, min(d, y2) - y1
                expected[label] = [a / (x2 - x1), b / (y2 - y1), c / (x2 - x1), d / (y2 - y1)]
        assert expected and labels.tolist() == list(expected)
        assert_close(boxes, torch.tensor(list(expected.values())))
        windows.append(window)
    assert 0.08 < windows.count((0, 0, 1, 1)) / 300 < 0.3 and len(set(windows)) > 200


def test_the_overlap_rules_take_effect():
    """Few random patches have an IoU of 0.7 with this box, but one rule in seven finds such a patch."""
    box = torch.tensor([[0.1, 0.1, 0.5, 0.6]])
    windows = [window_of(ssd_random_crop(IMAGE, box, [0], seeded(seed), 1000)[0]) for seed in range(200)]
    assert (box_iou(torch.tensor(windows), box) >= 0.7).float().mean() > 0.12


@pytest.mark.parametrize("device", mmops.testing.devices(), ids=str)
def test_any_layout_and_device_gets_the_same_crop(device):
    patch, boxes, labels = ssd_random_crop(IMAGE, BOXES, LABELS, seeded(1))
    assert patch.shape != IMAGE.shape
    frames = LayoutTensor(torch.stack([IMAGE, -IMAGE]).permute(0, 3, 2, 1), "FCWH").to(device)
    result = ssd_random_crop(frames, LayoutTensor(BOXES.to(device), "N?"), LABELS.to(device), seeded(1))
    expected = LayoutTensor(torch.stack([patch, -patch]).permute(0, 3, 2, 1), "FCWH")
    assert_close(result, (expected, LayoutTensor(boxes, "N?"), labels))
    assert {each.device for each in result} == {frames.device}


def test_arrays_and_lists():
    expected = ssd_random_crop(IMAGE, BOXES, LABELS, seeded(1))
    arrays = ssd_random_crop(IMAGE.numpy(), BOXES.numpy(), LABELS.numpy(), seeded(1))
    assert_close(arrays, [each.numpy() for each in expected])
    assert_close(ssd_random_crop(IMAGE, BOXES.tolist(), LABELS.tolist(), seeded(1)), expected)


def test_a_batch_crops_each_sample_in_turn():
    images, boxes, labels = [IMAGE, IMAGE[:30]], [BOXES, BOXES[:1]], [LABELS, LABELS[:1]]
    result = ssd_random_crop(Batch(images, "HWC"), Batch(boxes), labels, seeded(1))
    generator = seeded(1)
    crops = [ssd_random_crop(*sample, generator) for sample in zip(images, boxes, labels, strict=True)]
    patches, boxes, labels = zip(*crops, strict=True)
    assert_close(result, (Batch(patches, "HWC"), Batch(boxes), Batch(labels)))


def test_the_default_generator_is_torchs():
    torch.manual_seed(1)
    assert_close(ssd_random_crop(IMAGE, BOXES, LABELS), ssd_random_crop(IMAGE, BOXES, LABELS, seeded(1)))


def test_results_share_no_memory_with_the_inputs():
    inputs = IMAGE, BOXES, LABELS
    for result, given in zip(ssd_random_crop(*inputs, attempts=0), inputs, strict=True):
        assert result.shape == given.shape and not np.shares_memory(result.numpy(), given.numpy())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shape", [(60, 90), (1, 1), (1, 500), (0, 4)])
@pytest.mark.parametrize(
    ("boxes", "kept"),
    [
        ([], 0),
        ([[math.nan, 0, 1, 1], [-math.inf, 0, math.inf, 1]], 0),
        ([[1.5, 1.5, 2, 2]], 0),
        ([[0.5, 0.5, 0.5, 0.5]], 1),
        ([[0.8, 0.8, 0.2, 0.2]], 1),
        ([[0, 0, 1, 1]], 1),
    ],
)
def test_ends_on_any_input(shape, boxes, kept):
    for seed in range(8):
        patch, result, labels = ssd_random_crop(torch.ones(shape), boxes, [1] * len(boxes), seeded(seed))
        assert bool(patch.numel()) == all(shape) and result.shape == (kept, 4) and labels.shape == (kept,)
        assert ((result >= 0) & (result <= 1)).all()


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ((IMAGE, BOXES * 90, LABELS), ValueError, r"boxes must be in 0\.\.1.* in row 0"),
        ((IMAGE, BOXES[:, :3], LABELS), ValueError, r"boxes must have shape \(N, 4\), got \(3, 3\)"),
        ((IMAGE, BOXES, LABELS[:2]), ValueError, r"labels must have 3 rows like boxes, got shape \(2,\)"),
        ((LayoutTensor(IMAGE, "H?C"), BOXES, LABELS), ValueError, r"axis W to be cropped, got layout 'H\?C'"),
        ((IMAGE, BOXES, LABELS, 0), TypeError, "generator must be a torch.Generator or None, got int"),
        ((IMAGE, BOXES, LABELS, None, 10**9), ValueError, "attempts must be at most 1000"),
        (
            (Batch([IMAGE]), [BOXES] * 2, [LABELS]),
            ValueError,
            "boxes must be .* of 1 samples like image, got 2",
        ),
    ],
)
def test_errors(args, error, message):
    with pytest.raises(error, match=message):
        ssd_random_crop(*args)
