"""The random crop of SSD (Liu et al., 2016)."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmops.layout._containers import Batch, data_of, letters_of, tag
from mmops.layout._functions import for_each_sample
from mmops.ops import _images
from mmops.ops._checks import FLOAT_DTYPES, INTEGER_DTYPES, as_int, check_tensor

__all__ = ["ssd_random_crop"]

MAX_ATTEMPTS = 1000
# The IoU that the patch must reach with some box that it keeps. None is the whole image.
_MIN_IOUS = (None, 0.0, 0.1, 0.3, 0.5, 0.7, 0.9)
_MIN_SIDE, _MIN_AREA, _MAX_ASPECT = 0.3, 0.1, 2

Patch = tuple[int, int, int, int]  # x1, y1, x2, y2 in pixels.


def ssd_random_crop(
    image: Any, boxes: Any, labels: Any, generator: torch.Generator | None = None, attempts: int = 50
) -> tuple[Any, Any, Any]:
    """Cut out a random patch, and keep the boxes whose centre is inside it, clipped and rescaled.

    It draws one of seven rules: the whole image, any patch that keeps a box, or a patch whose IoU with a
    box that it keeps is at least 0.1, 0.3, 0.5, 0.7 or 0.9. A patch has at least 0.3 of each side and 0.1
    of the area, and an aspect ratio between 1/2 and 2. When a rule finds no patch, another is drawn.

    Args:
        image: A `LayoutTensor` with the axes H and W, or a `Batch`. A plain tensor or NumPy array is HW,
            HWC or DHWC. All frames or slices get the same crop.
        boxes: `(N, 4)`: x1, y1, x2, y2 in 0..1. One that is not finite is dropped, and a coordinate outside
            -1..2 raises. For a `Batch`, a `Batch` or list of them.
        labels: `(N, ...)`, of any dtype. For a `Batch`, a `Batch` or list of them.
        generator: By default torch's own, which differs from one DataLoader worker to the next.
        attempts: How many patches a rule may try; at most 1,000.

    Returns:
        Copies of the patch, its boxes and their labels, each with the layout that it came with.
    """
    if not isinstance(image, Batch):
        return _crop(image, boxes, labels, generator, attempts)
    for name, value in (("boxes", boxes), ("labels", labels)):
        if not hasattr(value, "__len__") or len(value) != len(image):
            got = len(value) if hasattr(value, "__len__") else type(value).__name__
            raise ValueError(f"{name} must be a Batch or list of {len(image)} samples like image, got {got}")
    options = (
        for_each_sample("generator", generator, len(image)),
        for_each_sample("attempts", attempts, len(image)),
    )
    crops = [_crop(*sample) for sample in zip(image, boxes, labels, *options, strict=True)]
    return (
        Batch([crop[0] for crop in crops], letters_of(image)),
        Batch([crop[1] for crop in crops], letters_of(boxes)),
        Batch([crop[2] for crop in crops], letters_of(labels)),
    )


def _crop(image: Any, boxes: Any, labels: Any, generator: Any, attempts: Any) -> tuple[Any, Any, Any]:
    pixels, letters = _images.image_and_letters("image", image)
    rows, columns = (_images.find_axis("image", letters, letter, "to be cropped") for letter in "HW")
    corners, classes = _as_boxes(boxes), _as_data("labels", labels, torch.int64)
    if classes.shape[:1] != corners.shape[:1]:
        raise ValueError(f"labels must have {len(corners)} rows like boxes, got shape {tuple(classes.shape)}")
    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator or None, got {type(generator).__name__}")
    attempts = as_int("attempts", attempts, 0, MAX_ATTEMPTS)

    # A copy, since `numpy` forbids resizing a storage for good.
    relative = corners.detach().to("cpu", torch.float64, copy=True).numpy()
    _check_relative(relative)
    finite = np.isfinite(relative).all(1).nonzero()[0]
    size = np.array([pixels.shape[columns], pixels.shape[rows]])
    patch = _draw_patch(relative[finite], size, generator, attempts)
    window = np.array([0.0, 0.0, 1.0, 1.0])
    if patch is not None:
        x1, y1, x2, y2 = patch
        pixels = pixels.narrow(columns, x1, x2 - x1).narrow(rows, y1, y2 - y1)
        window = np.array(patch) / np.tile(size, 2)
    kept = finite[_has_centre(window[None], relative[finite])[0]]
    rescaled = (relative[kept] - np.tile(window[:2], 2)) / np.tile(window[2:] - window[:2], 2)
    dtype = corners.dtype if corners.is_floating_point() else torch.float32
    results = (
        pixels.clone(),
        torch.tensor(rescaled.clip(0, 1), dtype=dtype, device=corners.device),
        classes[torch.from_numpy(kept).to(classes.device)],
    )
    image, boxes, labels = (
        tag(_images.in_kind(result, given), letters_of(given))
        for result, given in zip(results, (image, boxes, labels), strict=True)
    )
    return image, boxes, labels


def _as_data(name: str, value: Any, dtype_if_empty: torch.dtype) -> Tensor:
    if isinstance(value, (list, tuple)):
        return torch.tensor(value, dtype=None if value else dtype_if_empty)
    return data_of(value, name)


def _as_boxes(boxes: Any) -> Tensor:
    corners = _as_data("boxes", boxes, torch.float32)
    if corners.shape == (0,) and letters_of(boxes) is None:
        corners = corners.reshape(0, 4)
    check_tensor("boxes", corners, ("N", 4), dtypes=FLOAT_DTYPES + INTEGER_DTYPES)
    return corners


def _check_relative(boxes: np.ndarray) -> None:
    """Refuse boxes in pixels, all of which would otherwise be dropped without a word."""
    far = (np.isfinite(boxes) & ((boxes < -1) | (boxes > 2))).any(1)
    if far.any():
        row = far.argmax()
        raise ValueError(
            f"boxes must be in 0..1, as fractions of the image's size, got {boxes[row].tolist()} in row {row}"
        )


def _draw_patch(
    boxes: np.ndarray, size: np.ndarray, generator: torch.Generator | None, attempts: int
) -> Patch | None:
    """Try the rules in a random order. The whole image, None, is among them and ends the search."""

    def uniform(*shape: int) -> np.ndarray:
        device = "cpu" if generator is None else generator.device
        return (
            torch.rand(shape, generator=generator, dtype=torch.float32, device=device).cpu().double().numpy()
        )

    for rule in uniform(len(_MIN_IOUS)).argsort():
        min_iou = _MIN_IOUS[rule]
        if min_iou is None or not size.all():
            break
        sides = np.ceil((_MIN_SIDE + (1 - _MIN_SIDE) * uniform(attempts, 2)) * size)
        starts = np.floor(uniform(attempts, 2) * (size - sides + 1))
        allowed = (sides.max(1) <= _MAX_ASPECT * sides.min(1)) & (sides.prod(1) >= _MIN_AREA * size.prod())
        patches = np.concatenate([starts, starts + sides], axis=1)[allowed]
        windows = patches / np.tile(size, 2)
        if len(boxes):
            patches = patches[(_has_centre(windows, boxes) & (_ious(windows, boxes) >= min_iou)).any(1)]
        if len(patches):
            x1, y1, x2, y2 = map(int, patches[0])
            return x1, y1, x2, y2
    return None


def _has_centre(windows: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    return ((windows[:, None, :2] <= centres) & (centres <= windows[:, None, 2:])).all(2)


def _ious(windows: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    def area(low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return (high - low).clip(0).prod(-1)

    low, high = windows[:, None, :2], windows[:, None, 2:]
    shared = area(np.maximum(low, boxes[:, :2]), np.minimum(high, boxes[:, 2:]))
    return shared / (area(low, high) + area(boxes[:, :2], boxes[:, 2:]) - shared)
