"""Sigmoid focal loss in one pass each way, over blocks of elements that take no notice of rows.

With `z` the logit, negated at the row's label, and `q = sigmoid(z)`, the loss is a factor times
`q ** gamma * softplus(z)`. Nothing is added atomically, so both passes are deterministic.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from mmops.backends.cuda import backend
from mmops.backends.cuda._runtime.arithmetic import load_widened, scalar_like, widened
from mmops.backends.cuda._runtime.launch import FLOATS, blocks, kernel, summed_dtype
from mmops.backends.cuda._runtime.tile_sizes import TILE_SIZES

# Past this a sigmoid is exactly 0 or 1. Clamping there keeps 0 * inf out of the formulas.
_SATURATED = tl.constexpr(1000.0)


def _unsupported(input: Tensor, *_: Any) -> str | None:
    return "takes at most 2^30 classes" if input.shape[1] > 2**30 else None


@backend.kernel("sigmoid_focal_loss", dtypes=FLOATS, unsupported=_unsupported)
def sigmoid_focal_loss(
    input: Tensor, target: Tensor, weight: Tensor | None, gamma: float, alpha: float, reduction: str
) -> Tensor:
    block, _, warps = TILE_SIZES["focal_loss"]
    programs, reduces = blocks(input.numel(), block), reduction != "none"
    output = input.new_empty(programs, dtype=summed_dtype(input)) if reduces else input.new_empty(input.shape)
    _losses[programs](
        output, *_arguments(input, target, weight, gamma, alpha, reduction), block, num_warps=warps
    )
    return output.sum().to(input.dtype) if reduces else output


@sigmoid_focal_loss.backward(deterministic=True)
def sigmoid_focal_loss_backward(grad_output: Tensor, input: Tensor, *rest: Any) -> Tensor:
    grad_input = input.new_empty(input.shape)
    block, _, warps = TILE_SIZES["focal_loss"]
    _gradients[blocks(input.numel(), block)](
        grad_input, grad_output, *_arguments(input, *rest), block, num_warps=warps
    )
    return grad_input


def _arguments(
    input: Tensor, target: Tensor, weight: Tensor | None, gamma: float, alpha: float, reduction: str
) -> tuple[Any, ...]:
    scale = 1 / len(input) if reduction == "mean" else 1.0
    factors = alpha * scale, (1 - alpha) * scale
    return input, target, weight, input.numel(), input.shape[1], gamma, *factors, reduction != "none"


@triton.jit
def _own_block(
    input: tl.tensor,
    target: tl.tensor,
    weight: tl.tensor,
    count: tl.int64,
    classes: tl.int32,
    factors: tl.tuple,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """Return a block's offsets and mask, `z`, where it was negated, and the factor: NaN for a bad label."""
    start, lanes = tl.program_id(0).to(tl.int64) * BLOCK, tl.arange(0, BLOCK)
    mask = start + lanes < count
    logits = load_widened(input + start + lanes, mask)
    # Counting from the block's first row keeps each lane's division in 32 bits.
    place = (start % classes).to(tl.int32) + lanes
    label = tl.load(target + start // classes + place // classes, mask, other=0)
    is_label = label == place % classes
    factor = tl.where(is_label, scalar_like(factors[0], logits), scalar_like(factors[1], logits))
    if weight is not None:
        factor *= tl.load(weight + label, mask & (label >= 0) & (label < classes), other=1.0).to(logits.dtype)
    factor = tl.where((label >= -1) & (label <= classes), factor, float("nan"))
    return start + lanes, mask, tl.where(is_label, -logits, logits), is_label, factor


@triton.jit
def _terms(z: tl.tensor, gamma: tl.tensor) -> tl.tuple:
    """Return `q`, `1 - q`, `q ** gamma` and `softplus(z)`, none by a subtraction that could cancel."""
    small = tl.exp(-tl.abs(z))
    whole = 1 + small
    large = 1 / whole
    # The second term puts back what `whole` rounded away, which makes this `log1p(small)`.
    log = tl.log(whole) + (small - (whole - 1)) * large
    discount = tl.exp(gamma * (tl.maximum(tl.minimum(z, 0.0), -_SATURATED) - log))
    q, rest = tl.where(z < 0, small * large, large), tl.where(z < 0, large, small * large)
    return q, rest, discount, tl.maximum(z, 0.0) + log


@kernel
def _losses(
    output: tl.tensor,
    input: tl.tensor,
    target: tl.tensor,
    weight: tl.tensor,
    count: tl.int64,
    classes: tl.int32,
    gamma: tl.float64,
    of_label: tl.float64,
    of_others: tl.float64,
    REDUCES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at, mask, z, _, factor = _own_block(input, target, weight, count, classes, (of_label, of_others), BLOCK)
    terms = _terms(z, scalar_like(gamma, z))
    loss = terms[2] * terms[3] * factor
    if REDUCES:
        tl.store(output + tl.program_id(0), tl.sum(tl.where(mask, loss, 0.0)))
    else:
        tl.store(output + at, loss, mask)


@kernel
def _gradients(
    grad_input: tl.tensor,
    grad_output: tl.tensor,
    input: tl.tensor,
    target: tl.tensor,
    weight: tl.tensor,
    count: tl.int64,
    classes: tl.int32,
    gamma: tl.float64,
    of_label: tl.float64,
    of_others: tl.float64,
    REDUCES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at, mask, z, is_label, factor = _own_block(
        input, target, weight, count, classes, (of_label, of_others), BLOCK
    )
    power = scalar_like(gamma, z)
    q, rest, discount, softplus = _terms(z, power)
    slope = discount * (power * rest * tl.minimum(softplus, _SATURATED) + q) * factor
    upstream = widened(tl.load(grad_output)) if REDUCES else load_widened(grad_output + at, mask)
    tl.store(grad_input + at, tl.where(is_label, -slope, slope) * upstream, mask)
