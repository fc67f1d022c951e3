"""The sieve, trees, strips and early stops that the CPU kernels of NMS share."""

import math
import random

import numpy as np
import pytest
import torch

import mmops
from mmops import ops
from mmops.backends.cpu import nms, nms_match, nms_rotated, soft_nms
from mmops.backends.cpu._boxes import bvh, few, greedy, sorting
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
    monkeypatch.setattr(few, "_MOST_IN_A_CLASS", 0)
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
    monkeypatch.setattr(nms, "_FEWEST_TO_SORT_APART", 48)
    monkeypatch.setattr(nms, "_FEWEST_TO_SORT_BY_CLASS", 48)
    monkeypatch.setattr(few, "_MOST_IN_A_CLASS", 47)
    monkeypatch.setattr(greedy, "_FEWEST_TRIED", 8)


def assert_as_reference(call):
    results = []
    for backend in ("cpu", "reference"):
        with mmops.use_backend(backend), torch.random.fork_rng(devices=[]):
            results.append(call())
    assert_close(*results)


@pytest.mark.parametrize("seed", range(200))
def test_random_scenes(request, monkeypatch, seed):
    if seed < 100:  # The others are hard NMS, with a tree only where the sieve refuses.
        request.getfixturevalue("small_limits")
    draw, kind_of_nms = random.Random(seed), seed % 4 if seed < 100 else 2
    torch.manual_seed(seed)
    threads = draw.choice([1, 2, 3, 5])
    for module in (greedy, few):
        monkeypatch.setattr(module, "thread_count", lambda work: threads)
    counts = [48, 257, 400, 700] if seed < 160 else [1023, 1024, 1025, 2048, 2500]
    count, dtype = draw.choice(counts), draw.choice([torch.float32, torch.float64])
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
    if kind_of_nms == 0:
        assert_as_reference(lambda: ops.nms_match(torch.cat([boxes, scores[:, None]], 1), iou))
        return
    if kind_of_nms == 1:
        options |= {"type": "soft_nms", "method": draw.choice(["linear", "naive", "gaussian"])}
        boxes, scores = boxes.double(), scores.double()  # The reference multiplies in another order.
    else:
        options["score_threshold"] = draw.choice([0, 0, 0.2, 0.95])
        options["class_agnostic"] = draw.random() < 0.3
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


def assert_classes_as_reference(sizes):
    torch.manual_seed(len(sizes))
    labels = torch.repeat_interleave(torch.tensor(sizes))[torch.randperm(sum(sizes))]
    centres, sides = scene(len(labels))
    boxes, scores = upright(centres * (max(sizes) / sum(sizes)) ** 0.5, sides), torch.rand(len(labels))
    assert_as_reference(lambda: ops.batched_nms(boxes, scores, labels, {"iou_threshold": 0.4}))


SIZES_OF_CLASSES = [[5000], [3072], [3, 1025, 500, 2048, 1, 2500], [1024, 1024, 2049]]


@pytest.mark.parametrize("count", [2, 7])
@pytest.mark.parametrize("sizes", SIZES_OF_CLASSES, ids=str)
def test_threads_share_the_pages_of_classes(monkeypatch, threads, sizes, count):
    """With more threads than cores, some wait for one that is not running."""
    threads(count)
    monkeypatch.setattr(few, "thread_count", lambda work: count)
    monkeypatch.setattr(nms, "suppress", None)  # No tree may step in.
    assert_classes_as_reference(sizes)


@pytest.mark.parametrize("sizes", SIZES_OF_CLASSES, ids=str)
def test_a_page_needs_only_what_was_handed_over(monkeypatch, sizes):
    """Each page gets a launch of its own, and the classes take turns. Real threads may not do either."""
    pages, launch = [page for size in sizes for page in range(-(-size // few.PAGE))], few.run_tasks

    def page_by_page(kernel, _, *args):
        for task in np.argsort(pages, kind="stable"):
            launch(kernel, 1, *args, order=[task, len(pages)])

    monkeypatch.setattr(few, "run_tasks", page_by_page)
    monkeypatch.setattr(nms, "suppress", None)
    assert_classes_as_reference(sizes)


@pytest.mark.parametrize("max_num", [1, 63, 64, 100, 200, 900])
@pytest.mark.parametrize("count", [300, 1000])
def test_a_small_call_stops_no_sooner_than_max_num(count, max_num):
    torch.manual_seed(0)
    boxes, scores = upright(*scene(count)), torch.rand(count)
    assert_as_reference(lambda: ops.nms(boxes, scores, 0.2, max_num=max_num))


@pytest.mark.parametrize("count", [1, 3])
def test_a_later_page_can_leave_its_class_to_a_tree(monkeypatch, count):
    """Where the best boxes are copies of a far one, only the later pages meet leaves in vain."""
    monkeypatch.setattr(few, "thread_count", lambda work: count)
    torch.manual_seed(0)
    centres, sides = scene(6000)
    centres[:2048], sides[:2048] = 1e6, 50
    boxes = upright(centres, sides)
    assert few.kept_of(np.arange(3072), boxes.numpy().ravel(), None, 0.5, 0) is not None
    assert few.kept_of(np.arange(6000), boxes.numpy().ravel(), None, 0.5, 0) is None
    assert_as_reference(lambda: ops.nms(boxes, torch.linspace(1, 0, 6000), 0.5))


@pytest.mark.parametrize(
    ("outliers", "is_refused"),
    [("none", False), ("stretched", False), ("half tiny", False), ("one far", True)],
)
def test_the_sieve_leaves_to_a_tree_only_what_it_cant_tell_apart(outliers, is_refused):
    boxes = upright(*scene(4000, outliers)).numpy().ravel()
    assert (few.kept_of(np.arange(4000), boxes, None, 0.5, 0) is None) == is_refused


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


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("scale", [1e-22, 1e-19, 1, 1e17])
@pytest.mark.parametrize("twins", [150, 200, 700])
def test_an_iou_at_the_threshold_is_decided_as_the_reference_decides_it(dtype, scale, twins):
    """Each box has a twin that is moved by about a third of its width, for an IoU of about a half."""
    centres, sides = (
        torch.arange(twins, dtype=dtype)[:, None] * torch.tensor([0, 4]),
        1 + torch.rand(twins, 2),
    )
    shifts = sides * torch.tensor([1 / 3, 0]) * (1 + 3e-7 * torch.randn(twins, 1))
    boxes = torch.cat([upright(centres, sides), upright(centres + shifts, sides)]) * scale
    assert_as_reference(lambda: ops.nms(boxes, torch.linspace(1, 0, 2 * twins), 0.5))


@pytest.mark.parametrize("count", [0, 1, 100, 3000])
@pytest.mark.parametrize("bits", [0, 1, 0xFF00, 2**32 - 1, 2**40 + 8, 1 - 2**63, -(2**62), -(2**63), -1])
def test_the_radix_sort_is_stable_whichever_bits_differ(count, bits):
    draw = np.random.default_rng(0)
    keys, order = draw.integers(-(2**63), 2**63, count) & bits, draw.permutation(count)
    expected = order[keys.view(np.uint64)[order].argsort(kind="stable")]
    sorting.sort_by(order, keys)
    assert order.tolist() == expected.tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_scores_of_every_kind_are_ordered_as_torch_orders_them(dtype):
    tiny = torch.finfo(dtype).smallest_normal
    kinds = torch.tensor([*HOSTILE, -math.nan, -0.0, tiny, -tiny, tiny / 4, -tiny / 4, 1, -2], dtype=dtype)
    scores = kinds.repeat(3)[torch.randperm(3 * len(kinds))]
    expected = scores.argsort(descending=True, stable=True)
    assert sorting.by_falling_score(scores.numpy()).tolist() == expected.tolist()
