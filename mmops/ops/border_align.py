"""BorderAlign (Qiu et al., BorderDet, 2020)."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from mmops._core.op import Output, coordinate, feature
from mmops._core.torch_op import TensorOp
from mmops.ops._checks import as_int, check_tensor

__all__ = ["BorderAlign", "border_align"]

_MAX_POOL_SIZE = 1024


def _check(input: Tensor, boxes: Tensor, *_: Any) -> None:
    check_tensor("input", input, ("N", "4C", "H", "W"))
    if input.shape[1] % 4 != 0:
        raise ValueError(f"input must have a multiple of 4 channels, a quarter a side, got {input.shape[1]}")
    check_tensor("boxes", boxes, (input.shape[0], "K", 4), beside=input)


def _as_pool_size(pool_size: Any) -> int:
    return as_int("pool_size", pool_size, 1, _MAX_POOL_SIZE)


_op = TensorOp(
    "border_align",
    tensors=[feature("input", "NCHW", grad=True), coordinate("boxes", "???")],
    options="int pool_size",
    output=Output("NC??", like="input"),
    shape=lambda input, boxes, _: (input.shape[0], input.shape[1] // 4, boxes.shape[1], 4),
    check=_check,
    check_options=_as_pool_size,
)


@_op.function
def border_align(input: Tensor, boxes: Tensor, pool_size: int) -> Tensor:
    """Take the largest bilinear sample along each side of each box.

    Of equal samples the first gets the gradient. The top and the left start at `(x1, y1)`, and the other
    sides at `(x2, y2)`.

    Args:
        input: `(N, 4C, H, W)`. The quarters of its channels are for the top, left, bottom and right.
        boxes: `(N, K, 4)`: x1, y1, x2, y2 in the map's pixels. They get no gradient.
        pool_size: The even steps along a side, at most 1,024. Both ends are sampled.

    Returns:
        `(N, C, K, 4)`, with the sides in the same order.
    """
    return _op(input, boxes, _as_pool_size(pool_size))


class BorderAlign(nn.Module):
    """`border_align` with its option stored."""

    def __init__(self, pool_size: int) -> None:
        super().__init__()
        self.pool_size = _as_pool_size(pool_size)

    def forward(self, input: Tensor, boxes: Tensor) -> Tensor:
        return border_align(input, boxes, self.pool_size)

    def extra_repr(self) -> str:
        return f"pool_size={self.pool_size}"
