"""Types for argparse's numeric options. Each has both bounds, since a library may crash beyond them."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Callable
from typing import TypeVar

Number = TypeVar("Number", int, float)


def between(least: Number, most: Number) -> Callable[[str], Number]:
    """Return a parser of numbers of the bounds' type."""
    kind = "a whole number" if isinstance(least, int) else "a number"

    def parse(text: str) -> Number:
        with contextlib.suppress(ValueError):
            if least <= (number := type(least)(text)) <= most:
                return number
        raise argparse.ArgumentTypeError(f"must be {kind} from {least:g} to {most:g}, got {text!r}")

    return parse


worker_count = between(1, 1024)
