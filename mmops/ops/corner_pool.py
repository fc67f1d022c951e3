"""Corner pooling (Law and Deng, CornerNet, 2018)."""

from __future__ import annotations

from torch import Tensor, nn

from mmops.layout._functions import takes_layouts
from mmops.ops._checks import as_choice, check_tensor

__all__ = ["CornerPool"]


class CornerPool(nn.Module):
    """Replace each value of `(N, C, H, W)` maps with the maximum from there to one edge.

    Args:
        mode: The side that the maximum travels to. With "top" a position sees itself and all below it, with
            "left" itself and all to its right; "bottom" and "right" mirror those.
    """

    def __init__(self, mode: str) -> None:
        super().__init__()
        self.mode = as_choice("mode", mode, ("top", "bottom", "left", "right"))

    @takes_layouts("NCHW", x="NCHW")
    def forward(self, x: Tensor) -> Tensor:
        check_tensor("x", x, ("N", "C", "H", "W"))
        dim = 2 if self.mode in ("top", "bottom") else 3
        if self.mode in ("top", "left"):
            return x.flip(dim).cummax(dim).values.flip(dim)
        return x.cummax(dim).values

    def extra_repr(self) -> str:
        return f"mode={self.mode}"
