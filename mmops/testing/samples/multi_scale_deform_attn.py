from collections.abc import Iterator, Sequence
from math import inf, nan
from typing import Any

import torch

from mmops.testing.sample import ErrorInput, Make, Sample, error_inputs, sample_inputs


def _call(
    make: Make,
    levels: Sequence[tuple[int, int]] = ((3, 4), (2, 3)),
    *,
    images: int = 2,
    queries: int = 3,
    heads: int = 2,
    channels: int = 4,
    points: int = 1,
    margin: float = 0.0,
) -> tuple[Any, ...]:
    sizes = torch.tensor(levels).prod(1)
    samples = (images, queries, heads, len(levels), points)
    return (
        make.feature(make.normal(images, int(sizes.sum()), heads, channels)),
        make.index(levels),
        make.index(sizes.cumsum(0) - sizes),
        make.coordinate(make.uniform(*samples, 2, low=-margin, high=1 + margin)),
        make.coordinate(make.normal(*samples)),
    )


def _on_a_counting_map(make: Make, name: str, locations: Any, expected: Any, first: float = 1) -> Sample:
    """One sample for each query, from the 2x4 map that counts on from `first` as 2, 3 and so on."""
    value = make.feature([first, *range(2, 9)]).view(1, 8, 1, 1)
    places = make.coordinate(locations).view(1, -1, 1, 1, 1, 2)
    call = (value, make.index([[2, 4]]), make.index([0]), places, torch.ones_like(places[..., 0]))
    return Sample(name, call, expected=torch.tensor(expected).view(1, -1, 1), smooth=False)


@sample_inputs("multi_scale_deform_attn")
def samples(make: Make) -> Iterator[Sample]:
    call = value, shapes, starts, locations, weights = _call(make)
    yield Sample("two levels", call)
    lone: dict[str, Any] = {"images": 1, "heads": 1}
    yield Sample("over the border", _call(make, queries=29, points=2, margin=0.4, **lone))
    yield Sample("many channels", _call(make, channels=147, heads=1, margin=0.1))
    yield Sample("many points", _call(make, points=9, margin=0.1, **lone))
    yield Sample("thin and empty levels", _call(make, ((1, 1), (0, 3), (1, 3), (2, 1)), margin=0.5, **lone))
    yield Sample("int32 levels", (value, shapes.int(), starts.int(), *call[3:]), same_as="two levels")
    yield Sample("levels out of order", (value, shapes, make.index([6, 0]), locations, weights))
    places = [[0.125, 0.25], [0.5, 0.5], [1, 1], [0, 0.75], [1.125, 0.5], [0.5, -0.25], [-0.125, 0.25]]
    yield _on_a_counting_map(make, "known", places, [1, 4.5, 2, 2.5, 0, 0, 0.0])
    diverged = [[nan, 0.5], [0.5, 0.5], [0.5, inf], [-inf, 9], [1e30, 0.5], [0.5, -3e38]]
    yield _on_a_counting_map(make, "not finite", diverged, [nan, 4.5, nan, nan, 0, 0])
    yield _on_a_counting_map(make, "a NaN that no sample touches", [[1, 1], [7, 7], [1, 0]], [2.0, 0, 1], nan)
    yield Sample("no queries", _call(make, queries=0), expected=torch.empty(2, 0, 8))
    yield Sample("no images", _call(make, images=0), expected=torch.empty(0, 3, 8))
    yield Sample("no points", _call(make, points=0), expected=torch.zeros(2, 3, 8))
    misfits = {
        "levels that add up to more": ([[3, 4], [2, 400]], [0, 12], "18 positions.*add up to 812"),
        "levels that add up to less": ([[3, 4], [2, 2]], [0, 12], "18 positions.*add up to 16"),
        "negative sides": ([[-3, -4], [2, 3]], [0, 12], "must not be negative"),
        "a level past the end": ([[3, 4], [2, 3]], [0, 13], r"level_start_index .*got \[0, 13\]"),
    }
    for name, (bad_shapes, bad_starts, message) in misfits.items():
        misfit = (value, make.index(bad_shapes), make.index(bad_starts), locations, weights)
        yield Sample(name, misfit, expected=torch.full((2, 3, 8), nan), host_raises=message)
    many = _call(make, ((17, 20), (9, 10)), queries=310, points=2, margin=0.1)
    yield Sample("hundreds of queries", many, large=True)


@error_inputs("multi_scale_deform_attn")
def errors(make: Make) -> Iterator[ErrorInput]:
    call = value, shapes, starts, locations, weights = _call(make)

    def wrong(name: str, at: int, argument: Any, error: type[Exception], match: str) -> ErrorInput:
        return ErrorInput(name, (*call[:at], argument, *call[at + 1 :]), error, match)

    yield wrong("no heads", 0, value.flatten(2), ValueError, r"value .*heads, channels\), got \(2, 18, 8\)")
    yield wrong("float shapes", 1, shapes.float(), TypeError, "spatial_shapes .*got torch.float32")
    yield wrong("no shapes", 1, None, TypeError, "spatial_shapes must be a tensor or a list")
    yield wrong("starts", 2, starts[:1], ValueError, r"level_start_index .*\(2,\), got \(1,\)")
    levels = r"sampling_locations .*\(2, queries, 2, 2, points, 2\), got \(2, 3, 2, 1, 1, 2\)"
    yield wrong("levels", 3, locations[:, :, :, :1], ValueError, levels)
    queries = r"attention_weights .*\(2, 3, 2, 2, 1\), got \(2, 2, 2, 2, 1\)"
    yield wrong("queries", 4, weights[:, :2], ValueError, queries)
    yield wrong("device", 4, torch.empty(weights.shape, device="meta"), ValueError, "weights .*got meta")
