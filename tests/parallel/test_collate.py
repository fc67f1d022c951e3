import collections
import functools
import pickle

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.utils.data import DataLoader, default_collate
from torch.utils.data._utils.pin_memory import pin_memory

from mmops.layout import Batch, LayoutTensor
from mmops.parallel import DataContainer, collate, scatter
from mmops.testing import assert_close

Point = collections.namedtuple("Point", "x y")


def sample(number):
    return {
        "img": DataContainer(torch.full((3, 2 + number, 9 - number), float(number)), True, padding_value=-1),
        "boxes": DataContainer(torch.full((number, 4), float(number))),
        "meta": DataContainer({"number": number, "scale": torch.ones(2)}, cpu_only=True),
        "number": number,
    }


def test_it_pads_within_each_chunk():
    batch = collate([sample(number) for number in range(5)], samples_per_gpu=2)
    assert [chunk.shape for chunk in batch["img"].data] == [(2, 3, 3, 9), (2, 3, 5, 7), (1, 3, 6, 5)]
    assert [[len(boxes) for boxes in chunk] for chunk in batch["boxes"].data] == [[0, 1], [2, 3], [4]]
    assert [[meta["number"] for meta in chunk] for chunk in batch["meta"].data] == [[0, 1], [2, 3], [4]]
    assert (batch["img"].stack, batch["img"].padding_value, batch["meta"].cpu_only) == (True, -1, True)


@pytest.mark.parametrize("pad_dims", [1, 2, 3, 4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8, torch.bool])
def test_padding_equals_torchs_pad(pad_dims, dtype):
    torch.manual_seed(pad_dims)
    shapes = [[2] * (4 - pad_dims) + torch.randint(0, 5, (pad_dims,)).tolist() for _ in range(4)]
    items = [torch.randint(0, 2, shape).to(dtype) for shape in shapes]
    (stacked,) = collate([DataContainer(each, True, 1, pad_dims=pad_dims) for each in items], 4).data
    largest = torch.tensor(shapes).amax(0).tolist()
    for row, item in zip(stacked, items, strict=True):
        ends = [side for axis in (3, 2, 1, 0) for side in (0, largest[axis] - item.shape[axis])]
        assert_close(row, functional.pad(item, ends, value=1))


def test_a_batch_of_one_keeps_its_batch_axis():
    (part,) = scatter(collate([sample(1)]), [-1])
    assert part["img"].shape == (1, 3, 3, 8) and len(part["boxes"]) == len(part["meta"]) == 1


@pytest.mark.parametrize("count", range(1, 9))
def test_plain_tensors_stay_beside_their_samples_in_a_short_batch(count):
    batch = collate([{"first": number, **sample(number)} for number in range(count)], samples_per_gpu=4)
    parts = scatter(batch, ["cpu", "cpu"])
    assert sum(len(part["img"]) for part in parts) == count
    for part in parts:
        assert part["first"].tolist() == part["number"].tolist() == [meta["number"] for meta in part["meta"]]


@pytest.mark.parametrize(
    "item",
    [
        1,
        0.5,
        True,
        "a",
        b"a",
        np.float32(1),
        np.ones(2),
        torch.ones(2),
        Point(1, 2),
        (1, "a"),
        {"a": [1, 2]},
        [],
    ],
)
def test_it_takes_what_the_default_collate_takes(item):
    assert repr(collate([item] * 3, 2)) == repr(default_collate([item] * 3))


def test_arrays_are_stacked_too():
    flipped = np.arange(6).reshape(2, 3)[:, ::-1]
    (stacked,) = collate([DataContainer(flipped, True), DataContainer(flipped[:1], True)], 2).data
    assert stacked.tolist() == [[[2, 1, 0], [5, 4, 3]], [[2, 1, 0], [0, 0, 0]]]


def test_layouts_survive():
    small, large = LayoutTensor(torch.ones(3, 2, 2), "CHW"), LayoutTensor(torch.ones(3, 4, 2), "CHW")
    same, ragged, batches, padded = collate(
        [[small, each, Batch([each, each]), DataContainer(each, stack=True)] for each in (small, large)], 2
    )
    assert (same.layout, same.shape) == ("NCHW", (2, 3, 2, 2))
    assert (ragged.layout, [each.shape[1] for each in ragged]) == ("CHW", [2, 4])
    assert (batches.layout, [each.shape[1] for each in batches]) == ("CHW", [2, 2, 4, 4])
    (part,) = scatter(padded, ["cpu"])
    assert (part.layout, part.shape) == ("NCHW", (2, 3, 4, 2))
    assert collate([same, same]).layout == "?NCHW"
    with pytest.raises(ValueError, match="layouts must agree"):
        collate([small, LayoutTensor(small.data, "HWC")])


@pytest.mark.parametrize(
    ("second", "error", "message"),
    [
        (
            DataContainer(torch.ones(1, 2, 2), True),
            ValueError,
            r"sample 1 .*\(3, any, any\).*got \(1, 2, 2\)",
        ),
        (DataContainer(torch.ones(3, 2, 2)), ValueError, r"sample 1 .*stack=True.*got .*stack=False"),
        (torch.ones(3, 2, 2), ValueError, "sample 1 .*got Tensor"),
        (DataContainer("text", True), TypeError, "sample 1.* must be a tensor.*got str"),
    ],
)
def test_samples_that_do_not_fit_are_named(second, error, message):
    with pytest.raises(error, match=message):
        collate([DataContainer(torch.ones(3, 2, 2), stack=True), second], 2)


def test_bad_arguments():
    with pytest.raises(ValueError, match="samples_per_gpu must be at least 1, got 0"):
        collate([1], 0)
    with pytest.raises(ValueError, match="at least one sample"):
        collate([])
    with pytest.raises(TypeError, match="batch must be a list of samples, got dict"):
        collate(sample(1))


@pytest.mark.filterwarnings("ignore:.*pin_memory.*no accelerator")
def test_it_works_in_a_worker():
    samples = [sample(number) for number in range(4)]
    collate_fn = pickle.loads(pickle.dumps(functools.partial(collate, samples_per_gpu=2)))
    (batch,) = DataLoader(samples, 4, collate_fn=collate_fn, num_workers=1, pin_memory=True)
    expected = collate_fn(samples)
    assert_close([batch["img"].data, batch["boxes"].data], [expected["img"].data, expected["boxes"].data])
    assert batch["img"].data[0].is_pinned() == torch.cuda.is_available()


def test_pinning_reaches_the_tensors_that_will_move(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: tensor.to("meta"))
    batch = pin_memory(collate([sample(1), sample(2)], 2))
    assert batch["img"].stack and batch["img"].data[0].is_meta and batch["boxes"].data[0][1].is_meta
    assert batch["meta"].data[0][0]["scale"].is_cpu
