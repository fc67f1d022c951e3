"""What the ops on voxels and on 3D boxes share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from mmops.ops._checks import check_tensor
from mmops.ops._clouds import check_point_count

Number = TypeVar("Number", int, float)

INT32_MAX = 2**31 - 1


def check_points(name: str, points: Tensor, shape: Sequence[int | str], beside: Tensor | None = None) -> None:
    """Check a tensor whose last axis but one counts points."""
    check_tensor(name, points, shape, beside=beside)
    check_point_count(name, points.shape[-2])


def as_numbers(name: str, value: Any, count: int, as_number: Callable[[str, Any], Number]) -> list[Number]:
    """Return a sequence of `count` numbers as a list. One number stands for `count` equal ones."""
    if isinstance(value, (np.ndarray, Tensor)):
        value = value.tolist()
    if not isinstance(value, (tuple, list)):
        return [as_number(name, value)] * count
    if len(value) != count:
        raise ValueError(f"{name} must have {count} numbers, got {value!r}")
    return [as_number(name, each) for each in value]
