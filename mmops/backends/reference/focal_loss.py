import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from mmops.backends.reference import backend
from mmops.backends.reference._chunks import chunks, recomputed, summed_dtype

# Past this a sigmoid is exactly 0 or 1 in any dtype. Clamping there keeps 0 * inf out of the formula.
_SATURATED = 1000.0


@backend.kernel("sigmoid_focal_loss")
def sigmoid_focal_loss(
    input: Tensor, target: Tensor, weight: Tensor | None, gamma: float, alpha: float, reduction: str
) -> Tensor:
    rows, classes = input.shape
    dtype = summed_dtype(input)
    by_label = input.new_ones(classes + 1, dtype=dtype)
    if weight is not None:
        by_label[:classes] = weight
    target = target.masked_fill(target == -1, classes)
    labels = target.clamp(0, classes)
    row_weights = by_label[labels].masked_fill(labels != target, math.nan)

    def losses(logits: Tensor, part: slice) -> Tensor:
        is_label = labels[part, None] == torch.arange(classes, device=input.device)
        wrong = torch.where(is_label, -logits, logits).to(dtype)
        wrong = wrong.masked_fill(wrong < -_SATURATED, -_SATURATED)  # `clamp` would zero a NaN's gradient.
        loss = (gamma * logsigmoid(wrong.clamp(max=_SATURATED))).exp() * -logsigmoid(-wrong)
        loss = torch.where(is_label, alpha * loss, (1 - alpha) * loss) * row_weights[part, None]
        return loss if reduction == "none" else loss.sum(1)

    loss = torch.cat([recomputed(losses, input[part], part) for part in chunks(rows, classes)])
    if reduction != "none":
        loss = loss.sum() / (rows if reduction == "mean" else 1)
    return loss.to(input.dtype)
