"""What the image ops share: finding axes by name, and answering in the caller's kind of array."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmops.layout._containers import data_of, letters_of

PLAIN_LAYOUTS = {2: "HW", 3: "HWC", 4: "DHWC"}


def image_and_letters(name: str, image: Any) -> tuple[Tensor, str]:
    """Return an image's data and layout. A plain one is taken for HW, HWC or DHWC."""
    data, letters = (image, None) if type(image) is Tensor else (data_of(image, name), letters_of(image))
    if data.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got {data.layout}")
    if letters is not None:
        return data, letters
    if data.dim() not in PLAIN_LAYOUTS:
        raise ValueError(
            f"{name} must have a layout, or else be HW, HWC or DHWC, got a plain shape {tuple(data.shape)}"
        )
    return data, PLAIN_LAYOUTS[data.dim()]


def find_axis(name: str, letters: str, letter: str, purpose: str) -> int:
    if letter not in letters:
        raise ValueError(f"{name} must have an axis {letter} {purpose}, got layout {letters!r}")
    return letters.index(letter)


def in_memory_order(data: Tensor, letters: str, call: Callable[[Tensor, str], Tensor]) -> Tensor:
    """Run `call`, sparing a channels-first view of channels-last memory, as decoders give, its transpose."""
    if not data.is_contiguous() and "C" in letters:
        channels = letters.index("C")
        view = data.movedim(channels, -1)
        if view.is_contiguous():
            return call(view, letters.replace("C", "") + "C").movedim(-1, channels)
    return call(data, letters)


def in_kind(result: Tensor, given: Any) -> Any:
    """Return a NumPy array for a NumPy array."""
    return result.numpy() if isinstance(given, np.ndarray) else result
