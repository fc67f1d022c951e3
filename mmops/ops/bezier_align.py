"""BezierAlign (Liu et al., ABCNet, 2020)."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor, nn

from mmops._core.op import coordinate, feature
from mmops._core.torch_op import TensorOp
from mmops.ops import _rois
from mmops.ops._checks import as_bool, check_tensor

__all__ = ["BezierAlign", "bezier_align"]


def _check(input: Tensor, beziers: Tensor, *_: Any) -> None:
    check_tensor("input", input, ("N", "C", "H", "W"))
    check_tensor("beziers", beziers, ("K", 17), beside=input)


def _options(
    output_size: Any, spatial_scale: Any, sampling_ratio: Any, aligned: Any
) -> tuple[tuple[int, int], float, int, bool]:
    return (
        _rois.as_output_size(output_size),
        _rois.as_spatial_scale(spatial_scale),
        _rois.as_sampling_ratio(sampling_ratio),
        as_bool("aligned", aligned),
    )


_op = TensorOp(
    "bezier_align",
    tensors=[feature("input", "NCHW", grad=True, saved=False), coordinate("beziers", "??")],
    options="int[] output_size, float spatial_scale, int sampling_ratio, bool aligned",
    output=_rois.POOLED,
    shape=_rois.pooled_shape,
    check=_check,
    check_options=_options,
    check_values=functools.partial(_rois.check_batch_indices, name="beziers"),
)


@_op.function
def bezier_align(
    input: Tensor,
    beziers: Tensor,
    output_size: _rois.OutputSize,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    aligned: bool = True,
) -> Tensor:
    """Pool the region between two cubic Bézier curves to a fixed grid of bins, which straightens it.

    Bin `(i, j)` is upright, and centred `i / h` of the way from the top curve to the bottom one at
    `t = j / w`. The bins divide the region's size: the larger distance between the two ends of one curve,
    in x for the width and in y for the height.

    Args:
        input: Feature maps, `(N, C, H, W)`.
        beziers: `(K, 17)`: batch index, x and y of the top curve's four control points, and those of the
            bottom curve backwards. They get no gradient.
        output_size: Bins per region, an int or `(h, w)`; at most 1,024 a side.
        spatial_scale: Takes control points to the map's coordinates.
        sampling_ratio: Samples along each side of a bin, at most 128. With 0, `ceil` of the bin's size, and
            at least one.
        aligned: Subtract half a pixel after scaling. If False, a region is at least a pixel wide and high.

    Returns:
        `(K, C, h, w)`, in the dtype and memory format of `input`.
    """
    return _op(input, beziers, *_options(output_size, spatial_scale, sampling_ratio, aligned))


class BezierAlign(nn.Module):
    """`bezier_align` with its options stored."""

    def __init__(
        self, output_size: _rois.OutputSize, spatial_scale: float, sampling_ratio: int, aligned: bool = True
    ) -> None:
        super().__init__()
        options = _options(output_size, spatial_scale, sampling_ratio, aligned)
        self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned = options

    def forward(self, input: Tensor, beziers: Tensor) -> Tensor:
        return bezier_align(
            input, beziers, self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned
        )

    def extra_repr(self) -> str:
        names = ("output_size", "spatial_scale", "sampling_ratio", "aligned")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)
