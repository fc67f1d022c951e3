from collections.abc import Iterator
from math import inf, nan

import torch

from mmops.testing.sample import ErrorInput, Make, Sample, error_inputs, sample_inputs


@sample_inputs("sigmoid_focal_loss")
def samples(make: Make) -> Iterator[Sample]:
    logits, labels = make.feature(3 * make.normal(7, 5)), make.index([0, 5, 4, 2, 5, 1, 3])
    weight, unreduced = make.coordinate(make.uniform(5, low=0.5, high=2)), {"reduction": "none"}
    yield Sample("none", (logits, labels), unreduced)
    yield Sample("mean", (logits, labels))
    for reduction in ("none", "mean", "sum"):
        yield Sample(f"weighted {reduction}", (logits, labels, 1.5, 0.4, weight, reduction))
    yield Sample("cross entropy", (logits, labels, 0, 0.5), unreduced)
    negative = logits, make.index([0, -1, 4, 2, -1, 1, 3]), 1.5, 0.4, weight, "none"
    yield Sample("background as -1", negative, same_as="weighted none")
    yield Sample("int32 labels", (logits, labels.int()), unreduced, same_as="none")
    yield Sample("one class", (logits.view(35, 1), make.index(make.uniform(35, high=2))), unreduced)
    wide = make.feature(make.normal(3, 701)), make.index([701, 400, 700])
    yield Sample("rows across blocks", wide, unreduced)
    yield Sample("sum across blocks", wide, {"reduction": "sum"})
    sure = make.feature([[20, -20], [1e4, -1e4], [-1e4, 1e4]]), make.index([1, 1, 1])
    expected = torch.tensor([[15, 5], [7500, 2500], [0, 0.0]])
    yield Sample("large logits", sure, unreduced, expected=expected, smooth=False)
    diverged = make.feature([[inf, -inf, nan], [-inf, inf, 100]]), make.index([0, 0])
    for gamma in (0, 0.5, 2):
        expected = torch.tensor([[0, 0, nan], [inf, inf, 75]])
        yield Sample(f"not finite, gamma {gamma}", (*diverged, gamma), unreduced, expected, smooth=False)
    yield Sample("no rows", (logits[:0], labels[:0]), unreduced, expected=torch.empty(0, 5))
    yield Sample("mean of no rows", (logits[:0], labels[:0]), expected=torch.tensor(0.0))
    yield Sample(
        "bad label",
        (make.feature([[100.0]] * 3), make.index([1, 2, -2]), 2.0, 0.25, weight[:1], "none"),
        expected=torch.tensor([[75], [nan], [nan]]),
        host_raises="target row 1 has label 2",
    )
    many = make.feature(3 * make.normal(2100, 21)), make.index(make.uniform(2100, high=22))
    yield Sample("thousands of rows", many, large=True)


@error_inputs("sigmoid_focal_loss")
def errors(make: Make) -> Iterator[ErrorInput]:
    call = logits, labels = make.feature(make.normal(4, 3)), make.index([0, 1, 2, 3])
    yield ErrorInput("rank", (logits[0], labels), ValueError, r"input .*\(N, C\), got \(3,\)")
    yield ErrorInput("one-hot", (logits, logits.long()), ValueError, r"target .*\(4,\), got \(4, 3\)")
    yield ErrorInput("float labels", (logits, labels.float()), TypeError, "target .*got torch.float32")
    yield ErrorInput("weight", call, ValueError, r"weight .*\(3,\), got \(4,\)", {"weight": logits[:, 0]})
    yield ErrorInput("gamma", (*call, -1), ValueError, "gamma must be at least 0")
    yield ErrorInput("alpha", (*call, 2, -1), ValueError, "alpha must be at least 0")
    yield ErrorInput("reduction", call, ValueError, "reduction must be one of .*'max'", {"reduction": "max"})
