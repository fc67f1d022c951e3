import torch
from torch import Tensor

from mmops.backends.reference import backend


@backend.kernel("scatter")
def scatter(tensors: list[Tensor], device: torch.device) -> list[Tensor]:
    return [tensor.to(device) for tensor in tensors]


@backend.kernel("gather")
def gather(tensors: list[Tensor], device: torch.device, dim: int) -> Tensor:
    moved = scatter(tensors, device)
    return torch.cat(moved, dim) if len(moved) > 1 else moved[0]
