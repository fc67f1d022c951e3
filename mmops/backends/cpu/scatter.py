"""Copies to the host. They block, since host code may read a result at once."""

import torch
from torch import Tensor

from mmops.backends.cpu import backend


@backend.kernel("scatter")
def scatter(tensors: list[Tensor], device: torch.device) -> list[Tensor]:
    return [tensor if tensor.is_cpu else tensor.cpu() for tensor in tensors]


@backend.kernel("gather")
def gather(tensors: list[Tensor], device: torch.device, dim: int) -> Tensor:
    if len(tensors) == 1:
        return tensors[0].cpu()
    if all(tensor.is_cpu for tensor in tensors):
        return torch.cat(tensors, dim)
    # Each part goes straight to its slice, where `cat` would copy it on the host a second time.
    sizes, shape = [tensor.shape[dim] for tensor in tensors], list(tensors[0].shape)
    shape[dim] = sum(sizes)
    joined = torch.empty(shape, dtype=tensors[0].dtype, device=device)
    for part, tensor in zip(joined.split(sizes, dim), tensors, strict=True):
        part.copy_(tensor)
    return joined
