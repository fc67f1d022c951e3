"""A bias, an activation, a gain and a clip in one call (Karras et al., StyleGAN2-ADA, 2020)."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from mmops.layout._functions import takes_layouts
from mmops.ops._checks import as_choice, as_float, as_int, check_tensor

__all__ = ["bias_act"]

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "elu": F.elu,
    "selu": F.selu,
    "softplus": F.softplus,
    "swish": F.silu,
}


@takes_layouts("NC...", input="NC...", bias="?")
def bias_act(
    input: Tensor,
    bias: Tensor | None = None,
    dim: int = 1,
    act: str = "linear",
    alpha: float | None = None,
    gain: float | None = None,
    clamp: float | None = None,
    use_custom_op: bool = True,
) -> Tensor:
    """Add a bias, activate, multiply by a gain, and clip. It has derivatives of every order.

    Args:
        input: Any shape. The result has its dtype.
        bias: One value for each position along `dim`.
        dim: The axis of the bias.
        act: "linear", "relu", "lrelu", "tanh", "sigmoid", "elu", "selu", "softplus" or "swish".
        alpha: The negative slope of "lrelu"; by default 0.2.
        gain: By default the square root of 2 for "relu", "lrelu" and "swish", and else 1.
        clamp: The largest magnitude of the result.
        use_custom_op: Has no effect.
    """
    check_tensor("input", input, ["any"] * getattr(input, "ndim", 0))
    act = as_choice("act", act, ("linear", "lrelu", *_ACTIVATIONS))
    slope = 0.2 if alpha is None else as_float("alpha", alpha)
    if gain is None:
        gain = math.sqrt(2) if act in ("relu", "lrelu", "swish") else 1.0
    gain = as_float("gain", gain)
    limit = None if clamp is None else as_float("clamp", clamp, 0.0)
    if bias is not None:
        dim = as_int("dim", dim, -input.dim(), input.dim() - 1) % input.dim()
        check_tensor("bias", bias, (input.shape[dim],), beside=input)
        bias = bias.reshape(bias.shape[0], *[1] * (input.dim() - 1 - dim))
    if act == "linear" or (gain > 0 and (act == "relu" or (act == "lrelu" and slope >= 0))):
        # These commute with the gain, which then costs no pass over the tensor of its own.
        result = input * gain if bias is None else torch.add((bias * gain).to(input.dtype), input, alpha=gain)
        if act != "linear":
            result = result.relu_() if act == "relu" else F.leaky_relu_(result, slope)
    else:
        biased = input if bias is None else input + bias.to(input.dtype)
        result = F.leaky_relu(biased, slope) if act == "lrelu" else _ACTIVATIONS[act](biased)
        result = result if gain == 1 else result * gain
    return result if limit is None else result.clamp(-limit, limit)
