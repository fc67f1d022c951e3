import math

import torch
from torch import Tensor
from torch.nn import functional

from mmops.backends.reference import backend
from mmops.backends.reference._chunks import chunks
from mmops.backends.reference._distances import squared_distances


@backend.kernel("knn")
def knn(xyz: Tensor, centres: Tensor, k: int) -> Tensor:
    return _nearest(xyz, centres, k)[1].transpose(1, 2)


@backend.kernel("three_nn")
def three_nn(target: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    squares, indices = _nearest(source, target, 3)
    return squares.sqrt().where(target.isfinite().all(2, True), math.nan).to(target.dtype), indices


def _nearest(xyz: Tensor, centres: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return squared distances and indices, `(B, M, k)`. A point at no finite distance is no neighbour."""
    clouds, points, _ = xyz.shape
    parts = [
        _smallest(squared_distances(centres[:, chunk], xyz).nan_to_num(math.inf, math.inf), min(k, points))
        for chunk in chunks(centres.shape[1], clouds * points)
    ]
    squares, indices = (torch.cat(each, 1) for each in zip(*parts, strict=True))
    padding = (0, max(k - points, 0))
    indices = functional.pad(indices.where(squares < math.inf, 0).int(), padding)
    return functional.pad(squares, padding, value=math.inf), indices


def _smallest(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the start of a stable sort. `topk` alone is much quicker, but takes any of equal values."""
    count = values.shape[2]
    last, numbers = values.topk(k, largest=False).values[..., -1:], torch.arange(count, device=values.device)
    priority = (numbers - count).where(values < last, numbers.where(values == last, count))
    chosen = priority.topk(k, largest=False).indices
    smallest, order = values.gather(2, chosen).sort(stable=True)
    return smallest, chosen.gather(2, order)
