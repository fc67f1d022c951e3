from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mmops.backends.reference import backend
from mmops.backends.reference._chunks import summed_dtype


@backend.kernel("correlation")
def correlation(input1: Tensor, input2: Tensor, reach: int, steps: Sequence[int]) -> Tensor:
    (height, width), side = input1.shape[2:], 2 * reach + 1
    first = input1.to(summed_dtype(input1))
    second = F.pad(input2.to(first.dtype), [reach * steps[1]] * 2 + [reach * steps[0]] * 2)
    planes = [
        (first * second.narrow(2, i * steps[0], height).narrow(3, j * steps[1], width)).sum(1)
        for i in range(side)
        for j in range(side)
    ]
    return torch.stack(planes, dim=1).unflatten(1, (side, side)).to(input1.dtype)
