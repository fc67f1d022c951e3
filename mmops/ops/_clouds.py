"""What the ops on neighbours share: limits, and checks of clouds, their counts and indices into them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from mmops.ops._checks import INTEGER_DTYPES, check_tensor

# Indices are int32.
MAX_POINTS = 2_000_000_000
INDEX_DTYPES = (torch.int32, torch.int64)


def check_point_count(name: str, count: int) -> None:
    # A symbolic size is checked when the graph runs. Comparing it now would bound an exported input.
    if not torch.compiler.is_compiling() and type(count) is int and count > MAX_POINTS:
        raise ValueError(f"{name} must have at most {MAX_POINTS:,} points in a cloud, got {count:,}")


def check_sample_count(name: str, count: int, least: int = 1) -> None:
    if not least <= count <= MAX_POINTS:
        raise ValueError(f"{name} must be at least {least} and at most {MAX_POINTS:,}, got {count}")


def check_clouds(names: Sequence[str], points: Tensor, centres: Tensor, columns: int | str = 3) -> None:
    """Require a batch of clouds, and a batch of centres to look from."""
    check_tensor(names[0], points, ("B", "N", columns))
    check_tensor(names[1], centres, (points.shape[0], "M", points.shape[2]), beside=points)
    check_point_count(names[0], points.shape[1])


def are_stacked(names: Sequence[str], first: Tensor | None, second: Tensor | None) -> bool:
    """Tell whether two tensors come with counts of their rows by cloud, and check those."""
    if first is None and second is None:
        return False
    if first is None or second is None:
        raise ValueError(f"{names[0]} and {names[1]} must be given together, got one of them")
    check_tensor(names[0], first, ("B",), dtypes=INTEGER_DTYPES)
    check_tensor(names[1], second, (first.shape[0],), dtypes=INTEGER_DTYPES)
    return True


def check_counts(name: str, counts: Tensor | None, rows: Tensor) -> None:
    listed = [] if counts is None else counts.tolist()
    if sum(listed) != len(rows) or min(listed, default=0) < 0:
        raise ValueError(f"{name} must hold counts that add up to the {len(rows)} rows, got {listed}")


def check_indices(indices: Tensor, points: int, first_row: int = 0) -> None:
    """Require indices of a cloud's points. 0 pads every search, and so is taken even for an empty cloud."""
    if indices.numel() == 0:
        return
    lowest, highest = indices.aminmax()
    end = max(points, 1)
    if int(lowest) < 0 or int(highest) >= end:
        place = ((indices < 0) | (indices.long() >= end)).nonzero()[0].tolist()
        value = int(indices[tuple(place)])
        place[0] += first_row
        raise ValueError(
            f"indices{place} is {value}, but its cloud has {points} points: "
            f"it must be at least 0 and below {end}"
        )
