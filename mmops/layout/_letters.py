"""Names for a tensor's axes.

The functions here work on plain strings, which `torch.compile` folds into constants.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

UNKNOWN = "?"
Order = str | Sequence[int]


class Layout(str):
    """An immutable string with a letter for each axis, equal to its `str`.

    N stands for samples, F frames, D depth, H height, W width and C channels. Other letters are free to
    use, and lower case is read as upper. `?` is an axis with no name, and alone may repeat.
    """

    __slots__ = ()

    def __new__(cls, letters: str = "") -> Layout:
        return super().__new__(cls, as_letters(letters))

    def __repr__(self) -> str:
        return f"Layout({str(self)!r})"

    def find(self, letter: str, *bounds: Any) -> int:
        """Return the axis that has this letter, or -1."""
        return super().find(letter.upper(), *bounds)

    def permute(self, order: Order) -> Layout:
        """Return the layout after `tensor.permute(order)`. `order` may also be the letters in a new order."""
        return Layout(permuted(self, as_axes(order, str(self))))

    def resize(self, n: int, fill: str = UNKNOWN) -> Layout:
        """Return the first `n` letters, padded at the end with `fill`."""
        if operator.index(n) < 0:
            raise ValueError(f"n must be at least 0, got {n}")
        if not isinstance(fill, str) or len(fill) != 1:
            raise ValueError(f"fill must be one letter or '?', got {fill!r}")
        return Layout(self[:n].ljust(n, fill))


def as_letters(layout: Any, name: str = "layout") -> str:
    """Return a valid layout as a plain string in upper case."""
    if not isinstance(layout, str):
        raise TypeError(f"{name} must be a string of axis letters such as 'HWC', got {layout!r}")
    letters = layout.upper()
    named = letters.replace(UNKNOWN, "")
    if named and not (layout.isascii() and named.isalpha()):
        raise ValueError(f"{name} must consist of the letters A to Z and '?', got {str(layout)!r}")
    if len(set(named)) != len(named):
        repeated = max(named, key=named.count)
        raise ValueError(f"{name} must name each axis once, got {letters!r} with {repeated!r} repeated")
    return letters


def check_rank(letters: str, shape: Sequence[int], name: str = "layout") -> None:
    if len(letters) != len(shape):
        raise ValueError(
            f"{name} must have {len(shape)} letters, one for each axis of shape {tuple(shape)}, "
            f"got {letters!r} with {len(letters)}"
        )


def permuted(letters: str, axes: Sequence[int]) -> str:
    return "".join([letters[axis] for axis in axes])


def inverse(axes: Sequence[int]) -> list[int]:
    return [axes.index(axis) for axis in range(len(axes))]


def as_axes(order: Any, letters: str, name: str = "order") -> list[int]:
    """Return a permutation of `letters`, given by numbers or by letters, as numbers from 0."""
    rank = len(letters)
    if isinstance(order, str):
        wanted = as_letters(order, name)
        if sorted(wanted) != sorted(letters):
            raise ValueError(
                f"{name} must have the {rank} letters of {letters!r} in any order, got {wanted!r}"
            )
        return axes_by_name(letters, wanted)
    axes = order.tolist() if hasattr(order, "tolist") else order
    if not isinstance(axes, Sequence) or not all(hasattr(axis, "__index__") for axis in axes):
        raise TypeError(f"{name} must be a sequence of axis numbers or a layout, got {order!r}")
    axes = [int(axis) + rank if axis < 0 else int(axis) for axis in axes]
    if sorted(axes) != list(range(rank)):
        raise ValueError(
            f"{name} must be a permutation of the {rank} axes {list(range(rank))}, got {order!r}"
        )
    return axes


def axes_by_name(letters: str, wanted: str) -> list[int]:
    """Return where each letter of `wanted` is. The other axes, in their order, go to its `?`."""
    others = [axis for axis, letter in enumerate(letters) if letter == UNKNOWN or letter not in wanted]
    return [others.pop(0) if letter == UNKNOWN else letters.index(letter) for letter in wanted]
