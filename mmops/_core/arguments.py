"""How an op describes its tensors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch

Role = Literal["feature", "coordinate", "index"]


@dataclass(frozen=True)
class Argument:
    """One tensor argument of an op. Its role decides how it is converted for a kernel.

    Its layout has a letter for each axis, in the order in which kernels read them, and `?` where an axis has
    no name. A final `...` stands for any further axes.
    """

    name: str
    role: Role
    layout: str
    grad: bool = False
    optional: bool = False


@dataclass(frozen=True)
class Output:
    """One result of an op.

    Args:
        layout: A letter for each axis; `?` where the axis has no name.
        like: The argument whose dtype it has and, if that is tagged, whose axis order; or the dtype itself.
        keeps_format: Whether it is `channels_last` when that argument is.
    """

    layout: str
    like: str | torch.dtype
    keeps_format: bool = False


def feature(name: str, layout: str, *, grad: bool = False, optional: bool = False) -> Argument:
    """Describe data. A kernel gets all of an op's features in one dtype that it declared."""
    return Argument(name, "feature", layout, grad, optional)


def coordinate(name: str, layout: str, *, grad: bool = False, optional: bool = False) -> Argument:
    """Describe positions or scores. A kernel gets float64 if the caller passed that, else float32."""
    return Argument(name, "coordinate", layout, grad, optional)


def index(name: str, layout: str, *, optional: bool = False) -> Argument:
    """Describe labels or indices. A kernel gets int64."""
    return Argument(name, "index", layout, False, optional)
