from collections.abc import Iterator

import torch

from mmops.parallel import DataContainer
from mmops.testing.sample import FLOAT_DTYPES, ErrorInput, Make, Sample, error_inputs, sample_inputs

_DTYPES = (*FLOAT_DTYPES, torch.int64, torch.uint8)


def _rows(make: Make, *shape: int) -> torch.Tensor:
    return make.feature(make.uniform(*shape, high=8))


@sample_inputs("scatter", _DTYPES)
def scatter_samples(make: Make) -> Iterator[Sample]:
    one, two = [make.device], [make.device] * 2
    images, labels = _rows(make, 5, 3, 2, 4), make.index([2**40, 1, -1, 0, 7])
    nested = {"images": images.cpu(), "targets": [labels.cpu(), (_rows(make, 5, 4).cpu(),)], "unused": []}
    yield Sample("nested, from the host", (nested, two))
    yield Sample("on the device", (images, two), expected=[images[:3], images[3:]])
    yield Sample("one device", ([images.cpu(), labels], one), expected=[[images, labels]])
    yield Sample("one row", (images[:1].cpu(), two), expected=[images[:1]])
    yield Sample("last axis", (images.cpu(), two, -1), expected=[images[..., :2], images[..., 2:]])
    scalar, no_rows = _rows(make).cpu(), _rows(make, 0, 5).cpu()
    yield Sample("no axes", (scalar, two), expected=[scalar] * 2)
    yield Sample("no rows", (no_rows, two), expected=[no_rows] * 2)
    chunks = [[labels[:2].cpu(), labels[2:].cpu()], [labels[:1].cpu()]]
    yield Sample("chunks", (DataContainer(chunks), two), expected=chunks)


@sample_inputs("gather", _DTYPES)
def gather_samples(make: Make) -> Iterator[Sample]:
    first, second = _rows(make, 3, 2, 2, 4), _rows(make, 2, 2, 2, 4)
    joined = torch.cat([first, second])
    outputs = [{"maps": each, "labels": [make.index([2**40] * len(each))]} for each in (first, second)]
    yield Sample("nested", (outputs, make.device))
    yield Sample("from the host", ([first.cpu(), second], make.device), expected=joined)
    yield Sample("one output", ([first.cpu()], make.device), expected=first)
    yield Sample("last axis", ([first[..., :1], first[..., 1:]], make.device, -1), expected=first)
    yield Sample("no rows", ([first[:0], second], make.device), expected=second)
    yield Sample("no axes", ([make.feature(1), make.feature(2)], make.device), expected=torch.tensor([1, 2]))


@error_inputs("scatter")
def scatter_errors(make: Make) -> Iterator[ErrorInput]:
    rows, two = _rows(make, 4, 2), [make.device] * 2
    yield ErrorInput("unknown device", (rows, [make.device, "gpu"]), ValueError, r"devices\[1\] .*got 'gpu'")
    yield ErrorInput(
        "absent device", (rows, ["cuda:99"]), ValueError, r"devices\[0\] .*present, got 'cuda:99'"
    )
    yield ErrorInput("no device", (rows, []), ValueError, "at least one device")
    yield ErrorInput("dim", ([rows], two, 2), ValueError, r"inputs\[0\] .*dim 2.*\(4, 2\)")
    uneven = {"images": rows, "targets": [rows[:1]]}
    yield ErrorInput("chunks", (uneven, two), ValueError, r"inputs\['targets'\]\[0\] .*inputs\['images'\]")
    yield ErrorInput("container", (DataContainer([rows] * 3), two), ValueError, "2 devices, got .* with 3")


@error_inputs("gather")
def gather_errors(make: Make) -> Iterator[ErrorInput]:
    rows = _rows(make, 4, 2)
    yield ErrorInput("no outputs", ([], make.device), ValueError, "at least one replica")
    yield ErrorInput(
        "shape", ([[rows], [rows[:, :1]]], make.device), ValueError, r"\[0\] .*\(4, 2\), \(4, 1\)"
    )
    yield ErrorInput("keys", ([{"a": rows}, {"b": rows}], make.device), ValueError, r"keys .*'a'.*'b'")
    yield ErrorInput("dtype", ([rows, rows.long()], make.device), ValueError, "same dtype .*torch.int64")
