from collections.abc import Iterator
from math import nan
from typing import Any

import torch

from mmops.testing.sample import ErrorInput, Make, Sample, error_inputs, sample_inputs
from mmops.testing.samples._clouds import along_x, cloud, diverged, lattice


def _known(name: str, args: tuple[Any, ...], expected: Any, host_raises: str | None = None) -> Sample:
    return Sample(name, args, expected=torch.tensor(expected, dtype=torch.int32), host_raises=host_raises)


@sample_inputs("ball_query")
def samples(make: Make) -> Iterator[Sample]:
    xyz, centres = cloud(make, 2, 50), cloud(make, 2, 7)
    yield Sample("full, padded and empty", (0, 0.3, 4, xyz, centres))
    counts = make.index([30, 0, 70, 0], torch.int32), make.index([5, 2, 7, 0], torch.int32)
    yield Sample("stacked", (0.1, 0.3, 4, xyz.flatten(0, 1), centres.flatten(0, 1), *counts))
    yield Sample("on the bounds", (1, 2, 20, lattice(make, 1, 60), lattice(make, 1, 5)))
    yield Sample("two dtypes", (0, 0.3, 4, xyz, make.coordinate(centres.cpu(), torch.float32)))
    yield Sample("many points", (0, 0.1, 6, cloud(make, 1, 1500), cloud(make, 1, 70)), large=True)
    yield Sample("many hits", (0, 0.8, 150, cloud(make, 1, 300), cloud(make, 1, 3)), large=True)
    wide = lattice(make, 1, 2000, side=40), lattice(make, 1, 64, side=40)
    yield Sample("a wide, thin shell", (19.99, 20.01, 3, *wide), large=True)

    line, origin = along_x(make, 2, 0.5, 1, 0, 1.5), along_x(make, 0, 9)
    yield _known("a shell keeps its centre", (1, 2, 4, line, origin), [[[2, 3, 4, 2], [0, 0, 0, 0]]])
    whole = make.index([5]), make.index([2])
    yield _known("a stacked shell", (1, 2, 4, line[0], origin[0], *whole), [[2, 3, 4, 2], [-1, 0, 0, 0]])
    yield _known("not finite", (0, 1e30, 4, diverged(make), along_x(make, 0, nan)), [[[1, 3, 5, 1], [0] * 4]])
    yield _known("no points", (0, 1, 2, line[:, :0], origin), [[[0, 0], [0, 0]]])
    nothing = make.index([0]), whole[1]
    yield _known("no stacked points", (0, 1, 2, line[0, :0], origin[0], *nothing), [[-1, 0], [-1, 0]])
    yield Sample("no centres", (0, 1, 2, xyz, centres[:, :0]), expected=torch.empty(2, 0, 2))
    wrong = line[0], origin[0], make.index([99]), make.index([1])
    yield _known(
        "wrong counts", (0, 1, 2, *wrong), [[1, 3], [-1, 0]], r"xyz_batch_cnt .* the 5 rows, got \[99\]"
    )


@error_inputs("ball_query")
def errors(make: Make) -> Iterator[ErrorInput]:
    xyz, counts = cloud(make, 2, 5), make.index([5])
    yield ErrorInput(
        "columns", (0, 1, 2, xyz[..., :2], xyz), ValueError, r"xyz .*\(B, N, 3\), got \(2, 5, 2\)"
    )
    yield ErrorInput(
        "batch", (0, 1, 2, xyz, xyz[:1]), ValueError, r"center_xyz .*\(2, M, 3\), got \(1, 5, 3\)"
    )
    yield ErrorInput("radii", (1, 1, 2, xyz, xyz), ValueError, "min_radius < max_radius, got 1.0 and 1.0")
    yield ErrorInput("samples", (0, 1, 0, xyz, xyz), ValueError, "sample_num must be at least 1")
    yield ErrorInput("one count", (0, 1, 2, xyz[0], xyz[0], counts), ValueError, "must be given together")
    yield ErrorInput("counted batch", (0, 1, 2, xyz, xyz, counts, counts), ValueError, r"xyz .*\(N, 3\)")
