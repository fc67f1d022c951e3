"""RoI max pooling (Girshick, Fast R-CNN, 2015)."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from mmops._core.op import coordinate, feature
from mmops._core.torch_op import TensorOp
from mmops.ops import _rois

__all__ = ["RoIPool", "roi_pool"]


def _options(output_size: Any, spatial_scale: Any) -> tuple[tuple[int, int], float]:
    return _rois.as_output_size(output_size), _rois.as_spatial_scale(spatial_scale)


_op = TensorOp(
    "roi_pool",
    tensors=[feature("input", "NCHW", grad=True), coordinate("rois", "??")],
    options="int[] output_size, float spatial_scale",
    output=_rois.POOLED,
    shape=_rois.pooled_shape,
    check=_rois.check_map_and_rois,
    check_options=_options,
    check_values=_rois.check_batch_indices,
)


@_op.function
def roi_pool(
    input: Tensor, rois: Tensor, output_size: _rois.OutputSize, spatial_scale: float = 1.0
) -> Tensor:
    """Take the largest pixel in each bin of each region of interest.

    Unlike torchvision's, an RoI is not rounded: it runs from `x1 * scale` to `(x2 + 1) * scale`, and a bin
    from the floor of its start to the ceiling of its end. An empty bin is 0. Of equal pixels, the first
    gets the gradient.

    Args:
        input: Feature maps, `(N, C, H, W)`.
        rois: `(K, 5)`: batch index, x1, y1, x2, y2. They get no gradient.
        output_size: Bins per RoI, an int or `(h, w)`; at most 1,024 a side.
        spatial_scale: Takes RoI coordinates to the map's.

    Returns:
        `(K, C, h, w)`, in the dtype and memory format of `input`.
    """
    return _op(input, rois, *_options(output_size, spatial_scale))


class RoIPool(nn.Module):
    """`roi_pool` with its options stored."""

    def __init__(self, output_size: _rois.OutputSize, spatial_scale: float = 1.0) -> None:
        super().__init__()
        self.output_size = _rois.as_output_size(output_size)
        self.spatial_scale = _rois.as_spatial_scale(spatial_scale)

    def forward(self, input: Tensor, rois: Tensor) -> Tensor:
        return roi_pool(input, rois, self.output_size, self.spatial_scale)

    def extra_repr(self) -> str:
        return f"output_size={self.output_size}, spatial_scale={self.spatial_scale}"
