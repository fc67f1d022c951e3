"""Corner pooling (Law and Deng, CornerNet, 2018)."""

from __future__ import annotations

from typing import ClassVar

from torch import Tensor, nn

from mmops.layout._functions import takes_layouts
from mmops.ops import _exportable
from mmops.ops._checks import as_choice, check_tensor

__all__ = ["CornerPool"]


class CornerPool(nn.Module):
    """Replace each value of `(N, C, H, W)` maps with the maximum from there to one edge.

    Args:
        mode: The side that the maximum travels to. With "top" a position sees itself and all below it, with
            "left" itself and all to its right; "bottom" and "right" mirror those.
    """

    cummax_dim_flip: ClassVar = {
        "top": (2, True),
        "bottom": (2, False),
        "left": (3, True),
        "right": (3, False),
    }

    def __init__(self, mode: str) -> None:
        super().__init__()
        self.mode = as_choice("mode", mode, list(self.cummax_dim_flip))

    @takes_layouts("NCHW", x="NCHW")
    def forward(self, x: Tensor) -> Tensor:
        check_tensor("x", x, ("N", "C", "H", "W"))
        dim, flips = self.cummax_dim_flip[self.mode]
        return _exportable.cummax(x.flip(dim), dim).flip(dim) if flips else _exportable.cummax(x, dim)

    def extra_repr(self) -> str:
        return f"mode={self.mode}"
