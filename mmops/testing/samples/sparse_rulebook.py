from collections.abc import Iterator

import torch

from mmops.testing.sample import ErrorInput, Make, Sample, error_inputs, sample_inputs
from mmops.testing.samples._sparse import sites

_SUBMANIFOLD, _TRANSPOSED = {"kind": "submanifold"}, {"kind": "transposed"}


@sample_inputs("sparse_rulebook", dtypes=[torch.int32])
def samples(make: Make) -> Iterator[Sample]:
    cloud, plane = (sites(make, 30, 2, [4, 5, 6]), 2, [4, 5, 6]), (sites(make, 25, 2, [7, 8]), 2, [7, 8])
    yield Sample("stride 2", (*cloud, 3, 2, 1))
    yield Sample("submanifold", (*cloud, 3), _SUBMANIFOLD)
    yield Sample("submanifold, even and dilated", (*cloud, (3, 1, 2), 1, 0, 2), _SUBMANIFOLD)
    yield Sample("uneven", (*cloud, (3, 1, 2), (2, 1, 3), (0, 1, 1)))
    yield Sample("stride with dilation", (*plane, 3, 2, 2, (2, 3)))
    yield Sample("transposed", (*plane, (3, 2), 2, (1, 0), (2, 1), (1, 0)), _TRANSPOSED)
    yield Sample("int64", (cloud[0].long(), *cloud[1:], 3, 2, 1), same_as="stride 2")
    yield Sample("no output site", (make.index([[0, 1, 1]], torch.int32), 1, [5, 5], 1, 2))
    far = [2**20, 2**20, 2**10]
    corner = cloud[0] + make.index([0, far[0] - 4, far[1] - 5, far[2] - 6], torch.int32)
    yield Sample("the far corner of 2^51 cells", (corner, 2, far, 3, 2, 1))
    far = [2**20, 2**20, 2**14]
    corner = sites(make, 40, 2, [4, 5, 6]) + make.index([0, far[0] - 4, far[1] - 5, far[2] - 6], torch.int32)
    yield Sample("no room for a row beside its key", (corner, 2, far, 3), _SUBMANIFOLD)
    yield Sample(
        "known",
        (make.index([[0, 2], [0, 1]], torch.int32), 1, [4], 2),
        expected=(
            torch.tensor([[0, 0], [0, 1], [0, 2]]),
            torch.tensor([[-1, 1, 0], [1, 0, -1]]),
            torch.tensor([[2, 1], [1, 0]]),
        ),
    )
    nothing = (torch.empty(0, 4), torch.empty(27, 0), torch.empty(27, 0))
    yield Sample("no sites", (cloud[0][:0], *cloud[1:], 3, 2, 1), expected=tuple(t.int() for t in nothing))
    crowd = sites(make, 4500, 2, [70, 70]), 2, [70, 70]
    yield Sample("crowded, submanifold", (*crowd, (1, 3)), _SUBMANIFOLD, large=True)
    yield Sample("crowded, stride 2", (*crowd, 2, (2, 1)), large=True)


@error_inputs("sparse_rulebook")
def errors(make: Make) -> Iterator[ErrorInput]:
    for name, rows, match in (
        ("repeated site", [[0, 1, 1], [0, 2, 1], [0, 1, 1]], "row 2 of indices.* repeats"),
        ("past the grid", [[0, 1, 1], [0, 5, 1]], "row 1 of indices.* outside the grid"),
        ("negative", [[0, 1, -1], [0, 2, 1]], "row 0 of indices.* outside the grid"),
        ("past the batch", [[0, 1, 1], [1, 1, 1]], "row 1 of indices.* outside the grid"),
        ("past int32", [[0, 1, 1], [0, 2, 2**32 + 1]], "row 1 of indices.* outside the grid"),
        ("columns", [[0, 1, 1, 1]], r"indices must have shape \(N, 3\), got \(1, 4\)"),
    ):
        yield ErrorInput(name, (make.index(rows), 1, [5, 5], 3, 2), ValueError, match)
    one = make.index([[0, 1, 1]])
    for name, options, match in (
        ("small grid", ([2, 5], 3), r"the output grid would be \[0, 3\]"),
        ("three sizes", ([5, 5], (3, 3, 3)), "kernel_size must be an integer or 2 of them"),
        ("no stride", ([5, 5], 3, 0), "stride must be at least 1, got 0"),
        ("too many cells", ([2**30, 2**30], 3), r"at most 2\^56 cells"),
        ("too many taps", ([100, 100], 65), "at most 4096 taps"),
    ):
        yield ErrorInput(name, (one, 1, *options), ValueError, match)
    yield ErrorInput("floats", (one.float(), 1, [5, 5]), TypeError, "indices must have one of the dtypes")
