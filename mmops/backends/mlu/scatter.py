import torch
from torch import Tensor

from mmops.backends.mlu import backend


@backend.kernel("scatter")
def scatter(tensors: list[Tensor], device: torch.device) -> list[Tensor]:
    # Only from pinned memory may a copy still be under way when the call returns.
    return [each.to(device, non_blocking=each.is_cpu and each.is_pinned()) for each in tensors]


@backend.kernel("gather")
def gather(tensors: list[Tensor], device: torch.device, dim: int) -> Tensor:
    parts = scatter(tensors, device)
    return torch.cat(parts, dim) if len(parts) > 1 else parts[0]
