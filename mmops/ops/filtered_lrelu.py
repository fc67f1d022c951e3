"""A leaky ReLU that does not alias (Karras et al., StyleGAN3, 2021)."""

from __future__ import annotations

from torch import Tensor

from mmops.layout._functions import takes_layouts
from mmops.ops._checks import as_float, as_int, check_tensor
from mmops.ops.bias_act import bias_act
from mmops.ops.upfirdn2d import Size, upfirdn2d

__all__ = ["filtered_lrelu"]


@takes_layouts("NCHW", input="NCHW")
def filtered_lrelu(
    input: Tensor,
    filter_up: Tensor | None = None,
    filter_down: Tensor | None = None,
    bias: Tensor | None = None,
    up: int = 1,
    down: int = 1,
    padding: Size = 0,
    gain: float = 2**0.5,
    slope: float = 0.2,
    clamp: float | None = None,
    flip_filter: bool = False,
    use_custom_op: bool = True,
) -> Tensor:
    """Add a bias to `(N, C, H, W)` maps, upsample and pad, apply a leaky ReLU, and downsample.

    The filters, `up`, `down`, `padding` and `flip_filter` are as in `upfirdn2d`; `bias`, `gain` and `clamp`
    as in `bias_act`. It has derivatives of every order.
    """
    check_tensor("input", input, ("N", "C", "H", "W"))
    up, biased = as_int("up", up, 1), input if bias is None else bias_act(input, bias)
    enlarged = upfirdn2d(biased, filter_up, up, 1, padding, flip_filter, up * up)
    activated = bias_act(enlarged, act="lrelu", alpha=as_float("slope", slope), gain=gain, clamp=clamp)
    return upfirdn2d(activated, filter_down, 1, down, 0, flip_filter)
