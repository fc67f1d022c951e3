"""The trees, strips and early stops that the CPU kernels of NMS share."""

import math
import random

import numpy as np
import pytest
import torch

import mmops
from mmops import ops
from mmops.backends.cpu import nms, nms_match, nms_rotated, soft_nms
from mmops.backends.cpu._boxes import bvh, greedy
from mmops.backends.cpu._boxes.bvh import find_leaves, found_size, tree_of
from mmops.backends.cpu._runtime.jit import kernel
from mmops.backends.cpu._runtime.scratch import indices
from mmops.testing import assert_close

HOSTILE = [math.nan, math.inf, -math.inf, 1e30, -1e30, 3e38, 1e7, 0.0, -1.0]


def upright(centres, sides):
    return torch.cat([centres - sides / 2, centres + sides / 2], dim=1)


def rotated(centres, sides):
    return torch.cat([centres, sides, torch.rand_like(centres[:, :1]) * 3], dim=1)


def quadrilaterals(centres, sides):
    corners = torch.tensor([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * (0.3 + 0.2 * torch.rand(len(sides), 4, 2))
    return (centres[:, None] + corners * sides[:, None]).flatten(1)


OPS = {
    "nms": lambda c, s, scores, iou: ops.nms(upright(c, s), scores, iou),
    "batched_nms": lambda c, s, scores, iou: ops.batched_nms(
        upright(c, s), scores, torch.arange(len(c)) % 3, {"iou_threshold": iou}
    ),
    "nms_rotated": lambda c, s, scores, iou: ops.nms_rotated(rotated(c, s), scores, iou),
    "nms_quadri": lambda c, s, scores, iou: ops.nms_quadri(quadrilaterals(c, s), scores, iou),
    "soft_nms": lambda c, s, scores, iou: ops.soft_nms(upright(c, s), scores, iou),
    "nms_match": lambda c, s, scores, iou: ops.nms_match(torch.cat([upright(c, s), scores[:, None]], 1), iou),
}


def scene(count, outliers="none"):
    """Centres and sides at one density, whatever the count."""
    field = 20 * count**0.5
    centres, sides = torch.rand(count, 2) * field, torch.empty(count, 2).uniform_(20, 100)
    match outliers:
        case "one far":
            centres[0] = 1e6
        case "many far":
            centres[::50] = 10 ** (7 * torch.rand_like(centres[::50])) * torch.randn_like(centres[::50])
        case "clusters on a diagonal":  # As when classes are kept apart by shifting their boxes.
            centres = centres / 4 + torch.randint(16, (count, 1)) * 1e5
        case "one huge":
            sides[0] = 1e6
        case "many huge":
            sides[::50] *= 100
        case "half tiny":
            sides[::2] /= 100
        case "some long and thin":
            sides[::50, 0] *= 100
        case "stretched":
            centres[:, 0] *= 1000
            sides[:, 0] *= 1000
    return centres, sides


@kernel
def count_leaves(forest, first, count):
    tree, total = tree_of(forest, first, count), 0
    found = indices(found_size(tree))
    for number in range(count):
        begin, end = find_leaves(found, tree, number, False)
        total += end - begin
    return total


def leaves_per_box(monkeypatch, name, count, outliers):
    """Call an op, and return how many leaves its trees find for the average box."""
    leaves = []

    def build_forest(shapes, members, starts, *options):
        forest = bvh.build_forest(shapes, members, starts, *options)
        leaves.extend(count_leaves(forest, *group) for group in zip(starts, np.diff(starts), strict=False))
        return forest

    for module in (greedy, soft_nms, nms_match):
        monkeypatch.setattr(module, "build_forest", build_forest)
    torch.manual_seed(0)
    with mmops.use_backend("cpu"):
        OPS[name](*scene(count, outliers), torch.rand(count), 0.5)
    return sum(leaves) / count


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize(
    "outliers",
    ["one far", "clusters on a diagonal", "one huge", "many huge", "half tiny", "some long and thin"],
)
def test_outliers_do_not_make_boxes_meet_more_others(monkeypatch, threads, name, outliers):
    threads(1)
    usual = leaves_per_box(monkeypatch, name, 12_000, "none")
    assert 1 <= usual < 12  # Of 750.
    assert leaves_per_box(monkeypatch, name, 12_000, outliers) < 1.5 * usual


@pytest.mark.parametrize("count", [5000, 200_000])
def test_far_boxes_at_every_distance_add_only_a_few_leaves(monkeypatch, threads, count):
    """Their own leaves lie in rings around the others, and some of those reach across."""
    threads(1)
    assert leaves_per_box(monkeypatch, "nms", count, "many far") < 20


def test_more_boxes_or_a_stretched_axis_add_no_leaves(monkeypatch, threads):
    threads(1)
    usual = leaves_per_box(monkeypatch, "nms", 5000, "none")
    assert leaves_per_box(monkeypatch, "nms", 200_000, "none") < 1.5 * usual
    assert leaves_per_box(monkeypatch, "nms", 5000, "stretched") < 1.5 * usual


@pytest.fixture
def small_limits(monkeypatch):
    """Make a few hundred boxes take the paths of many thousands, so that the reference can follow."""
    for module in (nms, nms_rotated, soft_nms, nms_match):
        monkeypatch.setattr(module, "_FEWEST_FOR_TREE", 48)
    for module in (nms, nms_rotated):
        monkeypatch.setattr(module, "_FEWEST_PER_STRIP", 60)
    monkeypatch.setattr(greedy, "_FEWEST_TRIED", 8)


def assert_as_reference(call):
    results = []
    for backend in ("cpu", "reference"):
        with mmops.use_backend(backend), torch.random.fork_rng(devices=[]):
            results.append(call())
    assert_close(*results)


@pytest.mark.parametrize("seed", range(100))
def test_random_scenes(monkeypatch, small_limits, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    threads = draw.choice([1, 2, 3, 5])
    monkeypatch.setattr(greedy, "thread_count", lambda work: threads)
    count, dtype = draw.choice([48, 257, 400, 700]), draw.choice([torch.float32, torch.float64])
    kind = draw.choice(["none", "many far", "clusters on a diagonal", "many huge", "half tiny", "stretched"])
    centres, sides = scene(count, kind)
    boxes = upright(centres * draw.choice([0, 0.5, 1, 1, 2]) + draw.choice([0, 0, 1e6]), sides)
    boxes = (boxes.round(decimals=draw.choice([-1, 3])) * draw.choice([1, 1, 1e-2, 1e-22])).to(dtype)
    scores = torch.rand(count, dtype=dtype).round(decimals=draw.choice([1, 6]))
    for tensor in draw.choice([[], [boxes] * 9, [boxes, scores] * 3]):
        tensor.view(-1)[draw.randrange(tensor.numel())] = draw.choice(HOSTILE)
    labels = torch.randint(draw.choice([1, 1, 3]), (count,))
    iou = draw.choice([0, 0.05, 0.25, 1 / 3, 0.5, 0.5, 0.7, 1])
    options = {"iou_threshold": iou, "offset": draw.randint(0, 1), "max_num": draw.choice([-1, -1, 3, 40])}
    if seed % 4 == 0:
        assert_as_reference(lambda: ops.nms_match(torch.cat([boxes, scores[:, None]], 1), iou))
        return
    if seed % 4 == 1:
        options |= {"type": "soft_nms", "method": draw.choice(["linear", "naive", "gaussian"])}
        boxes, scores = boxes.double(), scores.double()  # The reference multiplies in another order.
    else:
        options["score_threshold"] = draw.choice([0, 0, 0.2, 0.95])
    assert_as_reference(lambda: ops.batched_nms(boxes, scores, labels, options))


@pytest.mark.parametrize("name", ["nms", "nms_rotated", "nms_quadri"])
@pytest.mark.parametrize(("threads", "iou"), [(2, 0.2), (2, 0.4), (3, 0.3)])
def test_threads_share_one_class(monkeypatch, small_limits, name, threads, iou):
    decide, passes = greedy._decide, []
    monkeypatch.setattr(greedy, "thread_count", lambda work: threads)
    monkeypatch.setattr(greedy, "_decide", lambda *args: passes.append(args) or decide(*args))
    torch.manual_seed(threads)
    centres, sides = scene(900)
    centres, scores = centres * torch.tensor([2, 0.5]), torch.rand(900)
    assert_as_reference(lambda: OPS[name](centres, sides, scores, iou))
    _sample, (_, _, starts, _, _), (_, deferred, *_) = passes
    assert len(starts) == threads + 1 and np.diff(starts).max() < 1.5 * 900 / threads
    assert 0 < len(deferred) < 300


def test_crowded_boxes_are_not_cut_into_strips(monkeypatch, threads):
    cut, strips = greedy._cut_into_strips, []
    monkeypatch.setattr(greedy, "_cut_into_strips", lambda *args: strips.append(cut(*args)))
    torch.manual_seed(0)
    centres, sides = scene(40)
    with mmops.use_backend("cpu"):
        _, kept = ops.nms(upright(centres * 100, sides).repeat(500, 1), torch.rand(20_000), 0.5)
    assert len(kept) == 40 and strips == [None]


@pytest.mark.parametrize("kind", ["nms", "nms_rotated"])
@pytest.mark.parametrize(("copies", "most_tried"), [(1, 512), (30, 3000)])
def test_max_num_leaves_most_boxes_untried(monkeypatch, kind, copies, most_tried):
    torch.manual_seed(0)
    boxes = (upright if kind == "nms" else rotated)(*scene(30_000 // copies)).repeat_interleave(copies, 0)
    scores, labels = torch.linspace(1, 0, len(boxes)), torch.arange(len(boxes)) // copies % 5
    config, by_class, tried = {"type": kind, "iou_threshold": 0.5}, greedy.sorting.by_class, []
    with mmops.use_backend("cpu"):
        _, all_kept = ops.batched_nms(boxes, scores, labels, config)
        monkeypatch.setattr(
            greedy.sorting, "by_class", lambda *args: tried.append(len(args[0])) or by_class(*args)
        )
        _, kept = ops.batched_nms(boxes, scores, labels, config | {"max_num": 50})
    assert kept.tolist() == all_kept[:50].tolist() and sum(tried) <= most_tried
