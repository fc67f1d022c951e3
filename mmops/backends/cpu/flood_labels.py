"""A breadth-first flood with one queue. Each pixel enters it at most once."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import WIDE_DTYPES, Array, flat
from mmops.backends.cpu._runtime.scratch import indices

_NOTHING = np.empty(0, np.float32)


@backend.kernel("flood_labels", dtypes=WIDE_DTYPES)
def flood_labels(
    labels: Tensor, seeds: Tensor, embedding: Tensor | None, centres: Tensor | None, radius: float
) -> Tensor:
    grown, points, means = labels.clone(), _NOTHING, _NOTHING
    if embedding is not None and centres is not None:
        dtype = torch.promote_types(embedding.dtype, centres.dtype)
        points, means = flat(embedding.to(dtype)), flat(centres.to(dtype))
    _flood(flat(grown), flat(seeds), labels.shape[1], points, means, radius * radius)
    return grown


@kernel
def _flood(labels: Array, seeds: Array, width: int, embedding: Array, centres: Array, limit: float) -> None:
    queue, head, tail = indices(len(labels)), 0, 0
    for pixel in range(len(labels)):
        if labels[pixel] > 0 and seeds[pixel] != 0:
            queue[tail], tail = pixel, tail + 1
    depth = len(embedding) // len(labels)
    while head < tail:
        pixel, head = queue[head], head + 1
        label, x = labels[pixel], pixel % width
        left, right = pixel - 1 if x > 0 else -1, pixel + 1 if x + 1 < width else -1
        for near in (pixel - width, pixel + width, left, right):
            is_free = 0 <= near < len(labels) and labels[near] == 0
            if is_free and (depth == 0 or _is_within(embedding, near, centres, label, depth, limit)):
                labels[near], queue[tail], tail = label, near, tail + 1


@step
def _is_within(embedding: Array, pixel: int, centres: Array, label: int, depth: int, limit: float) -> bool:
    if (label + 1) * depth > len(centres):
        return False
    squares = embedding.dtype.type(0)
    for axis in range(depth):
        difference = embedding[pixel * depth + axis] - centres[label * depth + axis]
        squares += difference * difference
    return squares < embedding.dtype.type(limit)
