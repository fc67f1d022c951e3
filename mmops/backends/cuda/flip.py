"""Torch's own flip is one pass over memory already, so there is no Triton kernel."""

import torch
from torch import Tensor

from mmops.backends.cuda import backend

# Torch can't flip every dtype, but bits are all that moves.
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@backend.kernel("flip")
def flip(x: Tensor, dims: list[int]) -> Tensor:
    return x.view(_BITS.get(x.element_size(), x.dtype)).flip(dims).view(x.dtype)


@flip.backward(deterministic=True, stand_ins=True)
def flip_backward(grad_output: Tensor, x: Tensor, dims: list[int]) -> Tensor:
    return grad_output.flip(dims)
