from collections.abc import Sequence

import torch
from torch import Tensor

from mmops.backends.reference import backend


@backend.kernel("convert_color", dtypes=torch.uint8, memory_format=torch.preserve_format)
def convert_color(x: Tensor, dim: int, weights: Sequence[int]) -> Tensor:
    planes = x.int().unbind(dim)
    results = []
    for start in range(0, len(weights), len(planes) + 1):
        total = torch.full_like(planes[0], weights[start + len(planes)] + (1 << 14))
        for plane, weight in zip(planes, weights[start:], strict=False):
            total += plane * weight
        results.append((total >> 15).clamp(0, 255).to(torch.uint8))
    return torch.stack(results, dim)
