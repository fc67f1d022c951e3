"""Precise RoI pooling (Jiang et al., IoU-Net, 2018)."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from mmops._core.op import Output, coordinate, feature
from mmops._core.torch_op import TensorOp
from mmops.ops import _rois
from mmops.ops._checks import check_tensor

__all__ = ["PrRoIPool", "prroi_pool"]


def _check(features: Tensor, rois: Tensor, *_: Any) -> None:
    check_tensor("features", features, ("N", "C", "H", "W"))
    check_tensor("rois", rois, ("K", 5), beside=features)


def _options(output_size: Any, spatial_scale: Any) -> tuple[tuple[int, int], float]:
    return _rois.as_output_size(output_size), _rois.as_spatial_scale(spatial_scale)


_op = TensorOp(
    "prroi_pool",
    tensors=[feature("features", "NCHW", grad=True), coordinate("rois", "??", grad=True)],
    options="int[] output_size, float spatial_scale",
    output=Output("NCHW", like="features", keeps_format=True),
    shape=_rois.pooled_shape,
    check=_check,
    check_options=_options,
    check_values=_rois.check_batch_indices,
)


@_op.function
def prroi_pool(
    features: Tensor, rois: Tensor, output_size: _rois.OutputSize, spatial_scale: float = 1.0
) -> Tensor:
    """Take the exact mean of the bilinear surface over each bin of each region of interest.

    Pixels lie at whole coordinates, and there are zeros outside the map. An empty or inverted RoI gives 0.

    Args:
        features: `(N, C, H, W)`.
        rois: `(K, 5)`: batch index, x1, y1, x2, y2. Their corners get a gradient.
        output_size: Bins per RoI, an int or `(h, w)`; at most 1,024 a side.
        spatial_scale: Takes RoI coordinates to the map's.

    Returns:
        `(K, C, h, w)`, in the dtype and memory format of `features`.
    """
    return _op(features, rois, *_options(output_size, spatial_scale))


class PrRoIPool(nn.Module):
    """`prroi_pool` with its options stored."""

    def __init__(self, output_size: _rois.OutputSize, spatial_scale: float = 1.0) -> None:
        super().__init__()
        self.output_size, self.spatial_scale = _options(output_size, spatial_scale)

    def forward(self, features: Tensor, rois: Tensor) -> Tensor:
        return prroi_pool(features, rois, self.output_size, self.spatial_scale)

    def extra_repr(self) -> str:
        return f"output_size={self.output_size}, spatial_scale={self.spatial_scale}"
