import torch
from torch import Tensor

from mmops.backends.reference import backend

# Torch can't flip these, but their bits are all that moves.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


@backend.kernel("flip", memory_format=torch.preserve_format)
def flip(x: Tensor, dims: list[int]) -> Tensor:
    return x.view(_SIGNED[x.dtype]).flip(dims).view(x.dtype) if x.dtype in _SIGNED else x.flip(dims)
