import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map

from mmops.layout import Batch, Layout, LayoutTensor


def test_a_layout_is_its_string():
    assert Layout("hwc") == "HWC" == str(Layout("HWC"))
    assert {"HWC": 1}[Layout("HWC")] == 1
    assert repr(Layout("H?")) == "Layout('H?')"
    with pytest.raises(AttributeError):
        Layout("HWC").letters = "CHW"


def test_find():
    assert [Layout("FHWC").find(letter) for letter in "FHwCD"] == [0, 1, 2, 3, -1]


@pytest.mark.parametrize(
    "order", [(2, 0, 1), [-1, 0, 1], np.array([2, 0, 1]), torch.tensor([2, 0, 1]), "chw"]
)
def test_permute(order):
    result = Layout("HWC").permute(order)
    assert result == "CHW" and isinstance(result, Layout)


def test_resize():
    assert [Layout("HW").resize(n) for n in range(5)] == ["", "H", "HW", "HW?", "HW??"]
    assert Layout("HW").resize(3, "C") == "HWC"
    assert isinstance(Layout("HW").resize(3), Layout)


def image(height=2, width=3, layout="HWC"):
    return LayoutTensor(torch.rand(height, width, 3), layout)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Layout("HWH"), ValueError, "once, got 'HWH' with 'H' repeated"),
        (lambda: Layout("Hh"), ValueError, "'H' repeated"),
        (lambda: Layout("H W"), ValueError, "letters A to Z and '\\?', got 'H W'"),
        (lambda: Layout("Hß"), ValueError, "letters A to Z"),
        (lambda: Layout(3), TypeError, "string of axis letters"),
        (lambda: Layout("HWC").permute((0, 1)), ValueError, r"3 axes \[0, 1, 2\], got \(0, 1\)"),
        (lambda: Layout("HWC").permute((0, 1, 1)), ValueError, "permutation"),
        (lambda: Layout("HWC").permute((0, 1, -4)), ValueError, "permutation"),
        (lambda: Layout("HWC").permute((0, 1, 2.5)), TypeError, "axis numbers"),
        (lambda: Layout("HWC").permute("DHW"), ValueError, "letters of 'HWC' in any order, got 'DHW'"),
        (lambda: Layout("HW").resize(-1), ValueError, "at least 0"),
        (lambda: Layout("HW").resize(4, "C"), ValueError, "'C' repeated"),
        (lambda: Layout("HW").resize(4, "??"), ValueError, "one letter"),
        (lambda: image(layout="NHWC"), ValueError, r"3 letters.*\(2, 3, 3\), got 'NHWC' with 4"),
        (lambda: LayoutTensor([1], "C"), TypeError, "data must be a tensor or a NumPy array, got list"),
        (lambda: Batch([image(), image(layout="CHW")]), ValueError, "0 has 'HWC', sample 1 has 'CHW'"),
        (lambda: Batch([image(), image().data]), ValueError, "0 has 'HWC', sample 1 has None"),
        (lambda: Batch([image()], "CHW"), ValueError, "batch has 'CHW', sample 0 has 'HWC'"),
        (lambda: Batch([image().data], "NHWC"), ValueError, "layout of sample 0 must have 3 letters"),
        (lambda: Batch([torch.ones(2), torch.ones(2, 2)]), ValueError, "sample 1 must have 1 dimensions"),
        (lambda: Batch([torch.ones(2), "x"]), TypeError, "sample 1 must be a tensor"),
        (lambda: Batch(image()), TypeError, "list of tensors, got LayoutTensor"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_data_is_not_copied():
    tensor, array = torch.ones(2, 3), np.ones((2, 3))
    assert LayoutTensor(tensor, "HW").data is tensor
    assert np.shares_memory(LayoutTensor(array, "HW").data.numpy(), array)


@pytest.mark.filterwarnings("error")
def test_arrays_that_torch_cannot_share():
    array = np.arange(6, dtype=np.uint16).reshape(2, 3)
    for each in (array[:, ::-1], np.broadcast_to(array[:1], (2, 3)), array.astype(">u2")):
        assert LayoutTensor(each, "HW").data.tolist() == each.tolist()


def test_a_batch_falls_back_to_its_samples_layout():
    assert Batch([image(2, 3), image(4, 1)]).layout == "HWC"
    assert Batch([image().data, image()], "hwc")[0].layout == "HWC"
    assert Batch([image().data]).layout is None
    assert Batch([]).layout is None
    assert Batch([], "HWC").layout == "HWC"


def test_a_batch_is_indexed_like_a_tuple():
    samples = [image(2, 3), image(4, 1), image(1, 1)]
    batch = Batch(iter(samples))
    assert len(batch) == 3 and batch[-1].data is samples[2].data
    assert [each.shape for each in batch[:2]] == [(2, 3, 3), (4, 1, 3)]
    assert batch[:0].layout == "HWC"


def save_and_load(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    "trip",
    [lambda x: pickle.loads(pickle.dumps(x)), copy.deepcopy, save_and_load, lambda x: tree_map(copy.copy, x)],
)
def test_layouts_survive(trip):
    one = image()
    layout, tensor, batch = trip([Layout("F?"), one, Batch([image(4, 1), one])])
    assert isinstance(layout, Layout) and layout == "F?"
    assert tensor.layout == batch.layout == "HWC"
    assert torch.equal(tensor.data, one.data) and torch.equal(batch[1].data, one.data)


def test_to_keeps_the_layout():
    tensor, batch = image().to(torch.float64), Batch([image()]).to("meta")
    assert (tensor.layout, tensor.dtype) == ("HWC", torch.float64)
    assert (batch.layout, batch[0].device.type) == ("HWC", "meta")
