"""Resampling through a filter (Karras et al., StyleGAN2, 2020). Its pairs are (x, y)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mmops._core.op import Output, coordinate, feature
from mmops._core.torch_op import TensorOp
from mmops._versions import is_known
from mmops.layout._functions import takes_layouts
from mmops.ops._checks import as_bool, as_float, as_int, as_pair, check_tensor

__all__ = ["downsample2d", "filter2d", "upfirdn2d", "upsample2d"]

Size = int | Sequence[int]
Pair = tuple[int, int]

_MAX_FACTOR = 256
_MAX_PADDING = 1 << 16
# From this many taps, a pass along each axis is less work than one pass with their product.
_SEPARATE_FROM = 7


def _resampled_shape(
    input: Tensor, filter: Tensor, up: Pair, down: Pair, padding: Sequence[int], gain: float
) -> tuple[int, int, int, int]:
    left, right, top, bottom = padding
    height = (input.shape[2] * up[1] + top + bottom - filter.shape[0]) // down[1] + 1
    width = (input.shape[3] * up[0] + left + right - filter.shape[1]) // down[0] + 1
    return input.shape[0], input.shape[1], height, width


def _check(input: Tensor, filter: Tensor, *options: Any) -> None:
    check_tensor("input", input, ("N", "C", "H", "W"))
    check_tensor("filter", filter, ("h", "w"), beside=input)
    _, _, height, width = _resampled_shape(input, filter, *options)
    if is_known(filter.numel() == 0) or is_known(height < 1) or is_known(width < 1):
        raise ValueError(
            f"filter must have taps, and fit into input of size {tuple(input.shape[2:])} once that is "
            f"upsampled by {tuple(options[0])} and padded by {tuple(options[2])}, got {tuple(filter.shape)}"
        )


def _as_padding(padding: Any) -> tuple[int, ...]:
    if isinstance(padding, (tuple, list)) and len(padding) == 4:
        return tuple([as_int("padding", each, -_MAX_PADDING, _MAX_PADDING) for each in padding])
    x, y = as_pair("padding", padding, -_MAX_PADDING, _MAX_PADDING)
    return x, x, y, y


def _options(up: Any, down: Any, padding: Any, gain: Any) -> tuple[Pair, Pair, tuple[int, ...], float]:
    factors = as_pair("up", up, 1, _MAX_FACTOR), as_pair("down", down, 1, _MAX_FACTOR)
    return *factors, _as_padding(padding), as_float("gain", gain)


# A kernel correlates: the function has flipped the filter. `padding` is left, right, top, bottom.
_op = TensorOp(
    "upfirdn2d",
    tensors=[feature("input", "NCHW", grad=True, saved=False), coordinate("filter", "??")],
    options="int[] up, int[] down, int[] padding, float gain",
    output=Output("NCHW", like="input", keeps_format=True),
    shape=_resampled_shape,
    check=_check,
    check_options=_options,
)


def _as_filter(filter: Any, input: Any) -> Tensor:
    if filter is None:
        check_tensor("input", input, ("N", "C", "H", "W"))
        return torch.ones(1, 1, device=input.device)
    check_tensor("filter", filter, ("taps",) if getattr(filter, "ndim", 2) == 1 else ("h", "w"))
    return filter.detach()


@_op.function
def upfirdn2d(
    input: Tensor,
    filter: Tensor | None,
    up: Size = 1,
    down: Size = 1,
    padding: Size = 0,
    flip_filter: bool = False,
    gain: float = 1,
    use_custom_op: bool = True,
) -> Tensor:
    """Put zeros after each pixel, pad, convolve each channel where the filter fits, and keep some pixels.

    It has derivatives of every order.

    Args:
        input: `(N, C, H, W)`.
        filter: `(h, w)`; or `(taps,)` for both axes; or None for one tap. It must be finite, and gets no
            gradient.
        up: Each pixel is followed by `up - 1` zeros. An int or `(x, y)`, at most 256.
        down: Every `down`-th pixel is kept, from the first. An int or `(x, y)`, at most 256.
        padding: After upsampling: an int, `(x, y)` or `(left, right, top, bottom)`. A negative one crops.
        flip_filter: Correlate instead of convolving.
        gain: Multiplies the result.
        use_custom_op: Has no effect.
    """
    up, down, padding, gain = _options(up, down, padding, gain)
    filter = _as_filter(filter, input)
    if not as_bool("flip_filter", flip_filter):
        filter = filter.flip(list(range(filter.dim())))
    if filter.dim() == 1 and filter.shape[0] >= _SEPARATE_FROM:
        along_x = _op(input, filter[None], (up[0], 1), (down[0], 1), (*padding[:2], 0, 0), 1.0)
        return _op(along_x, filter[:, None], (1, up[1]), (1, down[1]), (0, 0, *padding[2:]), gain)
    return _op(input, filter if filter.dim() == 2 else filter[:, None] * filter, up, down, padding, gain)


def _resample_centred(
    input: Tensor, filter: Tensor | None, up: Size, down: Size, padding: Size, flip_filter: bool, gain: float
) -> Tensor:
    """Pad for the filter's size, so that only the factors and `padding` change the size."""
    up, down, padding, gain = _options(up, down, padding, gain)
    filter, padded = _as_filter(filter, input), []
    for axis, taps in enumerate((filter.shape[-1], filter.shape[0])):
        before, after = (taps + up[axis] - down[axis]) // 2, (taps - up[axis] - down[axis] + 1) // 2
        padded += [padding[2 * axis] + before, padding[2 * axis + 1] + after]
    return upfirdn2d(input, filter, up, down, padded, flip_filter, gain * up[0] * up[1])


@takes_layouts("NCHW", input="NCHW")
def filter2d(
    input: Tensor,
    filter: Tensor | None,
    padding: Size = 0,
    flip_filter: bool = False,
    gain: float = 1,
    use_custom_op: bool = True,
) -> Tensor:
    """Filter `(N, C, H, W)` maps and keep their size. The arguments are those of `upfirdn2d`."""
    return _resample_centred(input, filter, 1, 1, padding, flip_filter, gain)


@takes_layouts("NCHW", input="NCHW")
def upsample2d(
    input: Tensor,
    filter: Tensor | None,
    up: Size = 2,
    padding: Size = 0,
    flip_filter: bool = False,
    gain: float = 1,
    use_custom_op: bool = True,
) -> Tensor:
    """Enlarge maps `up` times. A filter that sums to 1 keeps their level. See `upfirdn2d`."""
    return _resample_centred(input, filter, up, 1, padding, flip_filter, gain)


@takes_layouts("NCHW", input="NCHW")
def downsample2d(
    input: Tensor,
    filter: Tensor | None,
    down: Size = 2,
    padding: Size = 0,
    flip_filter: bool = False,
    gain: float = 1,
    use_custom_op: bool = True,
) -> Tensor:
    """Shrink maps `down` times. The arguments are those of `upfirdn2d`."""
    return _resample_centred(input, filter, 1, down, padding, flip_filter, gain)
