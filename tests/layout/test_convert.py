import itertools
import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import mmops
from mmops import convert
from mmops.layout import Batch, LayoutTensor

INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.int64, torch.uint64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def maps():
    return LayoutTensor(torch.rand(2, 3, 4, 5), "NCHW")


@pytest.mark.parametrize("x", [maps().data, maps(), Batch([maps()]), Batch([])])
def test_what_fits_is_returned_itself(x):
    assert convert(x) is x
    assert convert(x, torch.float32, None, torch.contiguous_format, "cpu") is x
    assert convert(x, memory_format=torch.preserve_format) is x


def test_the_same_layout_changes_no_strides():
    x = convert(maps(), memory_format=torch.channels_last)
    assert convert(x, layout="nchw") is x
    assert convert(x, memory_format=torch.channels_last) is x


@pytest.mark.parametrize("device", mmops.testing.devices(), ids=str)
def test_every_permutation_and_back(device):
    x = maps().to(device)
    for letters in map("".join, itertools.permutations("NCHW")):
        result = convert(x, layout=letters)
        assert (result.layout, result.device) == (letters, x.device) and result.data.is_contiguous()
        assert torch.equal(result.data.cpu(), torch.einsum(f"NCHW->{letters}", x.data.cpu()))
        assert torch.equal(convert(result, layout="NCHW").data, x.data)


def test_unknown_axes_keep_their_order():
    assert convert(LayoutTensor(torch.ones(2, 3, 4), "??C"), layout="C??").shape == (4, 2, 3)


def test_memory_that_is_already_in_order_is_not_copied():
    x = convert(maps(), memory_format=torch.channels_last)
    assert (x.layout, x.shape, x.data.stride()) == ("NCHW", (2, 3, 4, 5), (60, 1, 15, 3))
    nhwc = convert(x, layout="NHWC")
    assert nhwc.data.data_ptr() == x.data.data_ptr()
    assert convert(nhwc, memory_format=torch.channels_last) is nhwc
    for memory_format in (torch.channels_last, torch.preserve_format):
        assert convert(nhwc, layout="NCHW", memory_format=memory_format).data.data_ptr() == x.data.data_ptr()


def test_a_batch_converts_each_sample():
    batch = Batch([torch.rand(2, 4, 3), torch.rand(5, 1, 3)], "HWC")
    result = convert(batch, torch.float64, "CHW")
    assert result.layout == "CHW"
    for new, old in zip(result, batch, strict=True):
        assert new.dtype == torch.float64 and torch.equal(new.data, old.data.permute(2, 0, 1).double())
    assert convert(batch[:0], layout="CHW").layout == "CHW"


def test_gradients_come_back_in_the_callers_form():
    x = maps()
    x.data.requires_grad_()
    upstream = torch.rand(2, 4, 5, 3, dtype=torch.float64)
    convert(x, torch.float64, "NHWC").data.backward(upstream)
    assert torch.equal(x.data.grad, upstream.permute(0, 3, 1, 2).float())


class Copies(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not function.is_view:
            self.made.append((result.device.type, result.dtype))
        return result


@pytest.mark.parametrize(
    ("options", "copies"),
    [
        ({"dtype": torch.half, "layout": "NHWC"}, [("cpu", torch.half)]),
        ({"dtype": torch.half, "device": "meta"}, [("cpu", torch.half), ("meta", torch.half)]),
        ({"dtype": torch.double, "device": "meta"}, [("meta", torch.float), ("meta", torch.double)]),
        ({"layout": "NHWC", "device": "meta"}, [("meta", torch.float), ("meta", torch.float)]),
    ],
)
def test_the_fewest_bytes_move(options, copies):
    x = maps()
    with Copies() as log:
        convert(x, **options)
    assert log.made == copies


@pytest.mark.parametrize("source", INTEGERS, ids=str)
def test_an_integer_survives_or_raises(source):
    edges = {
        sign * 2**bits + step
        for sign in (1, -1)
        for bits in (0, 7, 8, 11, 16, 24, 31, 53, 63)
        for step in (-1, 0, 1)
    }
    limits = torch.iinfo(source)
    for value in (each for each in edges if limits.min <= each <= limits.max):
        x = torch.tensor([0, value], dtype=source)
        for dtype in [*INTEGERS, *FLOATS, torch.bool]:
            if x.to(dtype).tolist() == [0, value]:
                assert convert(x, dtype).tolist() == [0, value]
            else:
                with pytest.raises(ValueError, match=rf"got {value} at index \(1,\)"):
                    convert(x, dtype)


@pytest.mark.parametrize("source", FLOATS, ids=str)
def test_a_float_outside_an_integer_dtype_raises(source):
    assert convert(torch.tensor([-0.5, 2.75, 255], dtype=source), torch.uint8).tolist() == [0, 2, 255]
    for value, dtype in [
        (256, torch.uint8),
        (-1, torch.uint8),
        (math.nan, torch.int32),
        (2.0**63, torch.int64),
    ]:
        with pytest.raises(ValueError, match="must survive the cast"):
            convert(torch.tensor([value], dtype=torch.float64).to(source), dtype)


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (maps(), {"layout": "HWC"}, ValueError, r"4 letters.*\(2, 3, 4, 5\), got 'HWC'"),
        (maps(), {"layout": "DHWC"}, ValueError, "letters of 'NCHW' in any order, got 'DHWC'"),
        (maps().data, {"layout": "NHWC"}, ValueError, "plain tensor.*LayoutTensor"),
        (torch.ones(2, 3), {"memory_format": torch.channels_last}, ValueError, r"4 dimensions.*\(2, 3\)"),
        (maps(), {"dtype": "NHWC"}, TypeError, "dtype must be a torch.dtype"),
        (maps(), {"memory_format": "NHWC"}, TypeError, "memory_format must be"),
        ([1.0], {}, TypeError, "got list"),
    ],
)
def test_errors(x, options, error, message):
    with pytest.raises(error, match=message):
        convert(x, **options)
