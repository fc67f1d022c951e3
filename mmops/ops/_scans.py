"""What the ops on voxels and on 3D boxes share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from mmops.ops._checks import check_tensor

Number = TypeVar("Number", int, float)

# Results that number points, or count them, are int32.
INT32_MAX = 2**31 - 1


def check_points(name: str, points: Tensor, shape: Sequence[int | str], beside: Tensor | None = None) -> None:
    """Check a tensor whose last axis but one counts points."""
    check_tensor(name, points, shape, beside=beside)
    count = points.shape[-2]
    if type(count) is int and count > INT32_MAX:
        raise ValueError(f"{name} must have at most {INT32_MAX:,} points, got {count:,}")


def as_numbers(name: str, value: Any, count: int, as_number: Callable[[str, Any], Number]) -> list[Number]:
    """Return a sequence of `count` numbers as a list. One number stands for `count` equal ones."""
    if isinstance(value, (np.ndarray, Tensor)):
        value = value.tolist()
    if not isinstance(value, (tuple, list)):
        return [as_number(name, value)] * count
    if len(value) != count:
        raise ValueError(f"{name} must have {count} numbers, got {value!r}")
    return [as_number(name, each) for each in value]
