"""RoIAlign of rotated regions (Ding et al., RoI Transformer, 2019)."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from mmops._core.op import coordinate, feature
from mmops._core.torch_op import TensorOp
from mmops.ops import _rois
from mmops.ops._checks import as_bool

__all__ = ["RoIAlignRotated", "roi_align_rotated"]


def _options(
    output_size: Any, spatial_scale: Any, sampling_ratio: Any, aligned: Any, clockwise: Any
) -> tuple[tuple[int, int], float, int, bool, bool]:
    return (
        _rois.as_output_size(output_size),
        _rois.as_spatial_scale(spatial_scale),
        _rois.as_sampling_ratio(sampling_ratio),
        as_bool("aligned", aligned),
        as_bool("clockwise", clockwise),
    )


_op = TensorOp(
    "roi_align_rotated",
    tensors=[feature("input", "NCHW", grad=True, saved=False), coordinate("rois", "??")],
    options="int[] output_size, float spatial_scale, int sampling_ratio, bool aligned, bool clockwise",
    output=_rois.POOLED,
    shape=_rois.pooled_shape,
    check=lambda input, rois, *_: _rois.check_map_and_rois(input, rois, columns=6),
    check_options=_options,
    check_values=_rois.check_batch_indices,
)


@_op.function
def roi_align_rotated(
    input: Tensor,
    rois: Tensor,
    output_size: _rois.OutputSize,
    spatial_scale: float,
    sampling_ratio: int = 0,
    aligned: bool = True,
    clockwise: bool = False,
) -> Tensor:
    """Average each rotated region of interest over a fixed grid of bins, from bilinear samples.

    Args:
        input: Feature maps, `(N, C, H, W)`.
        rois: `(K, 6)`: batch index, cx, cy, w, h, radians. They get no gradient.
        output_size: Bins per RoI, an int or `(h, w)`; at most 1,024 a side.
        spatial_scale: Takes the centres and sizes of RoIs to the map's coordinates.
        sampling_ratio: Samples along each side of a bin, at most 128. With 0, `ceil` of the bin's size.
        aligned: Subtract half a pixel after scaling. If False, an RoI is at least one pixel wide.
        clockwise: Whether a positive angle turns the RoI clockwise in the image, where y points down.

    Returns:
        `(K, C, h, w)`, in the dtype and memory format of `input`.
    """
    return _op(input, rois, *_options(output_size, spatial_scale, sampling_ratio, aligned, clockwise))


class RoIAlignRotated(nn.Module):
    """`roi_align_rotated` with its options stored.

    As in mmcv, `out_size` and `sample_num` are other names for `output_size` and `sampling_ratio`.
    """

    @_rois.takes_older_names
    def __init__(
        self,
        output_size: _rois.OutputSize,
        spatial_scale: float,
        sampling_ratio: int = 0,
        aligned: bool = True,
        clockwise: bool = False,
    ) -> None:
        super().__init__()
        options = _options(output_size, spatial_scale, sampling_ratio, aligned, clockwise)
        self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned, self.clockwise = options

    def forward(self, input: Tensor, rois: Tensor) -> Tensor:
        return roi_align_rotated(
            input,
            rois,
            self.output_size,
            self.spatial_scale,
            self.sampling_ratio,
            self.aligned,
            self.clockwise,
        )

    def extra_repr(self) -> str:
        return (
            f"output_size={self.output_size}, spatial_scale={self.spatial_scale}, "
            f"sampling_ratio={self.sampling_ratio}, aligned={self.aligned}, clockwise={self.clockwise}"
        )
