"""RoIAlign (He et al., Mask R-CNN, 2017)."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from mmops._core.op import coordinate, feature
from mmops._core.torch_op import TensorOp
from mmops.ops import _rois
from mmops.ops._checks import as_bool, as_choice

__all__ = ["RoIAlign", "roi_align"]

_POOL_MODES = ("avg", "max")


def _options(
    output_size: Any, spatial_scale: Any, sampling_ratio: Any, pool_mode: Any, aligned: Any
) -> tuple[tuple[int, int], float, int, str, bool]:
    return (
        _rois.as_output_size(output_size),
        _rois.as_spatial_scale(spatial_scale),
        _rois.as_sampling_ratio(sampling_ratio),
        as_choice("pool_mode", pool_mode, _POOL_MODES),
        as_bool("aligned", aligned),
    )


def _takes_maxima(*args: Any) -> bool:
    *_, pool_mode, _ = args
    return pool_mode == "max"


_op = TensorOp(
    "roi_align",
    tensors=[feature("input", "NCHW", grad=True, saved=_takes_maxima), coordinate("rois", "??")],
    options="int[] output_size, float spatial_scale, int sampling_ratio, str pool_mode, bool aligned",
    output=_rois.POOLED,
    shape=_rois.pooled_shape,
    check=_rois.check_map_and_rois,
    check_options=_options,
    check_values=_rois.check_batch_indices,
)


@_op.function
def roi_align(
    input: Tensor,
    rois: Tensor,
    output_size: _rois.OutputSize,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    pool_mode: str = "avg",
    aligned: bool = True,
) -> Tensor:
    """Pool each region of interest to a fixed grid of bins, from bilinear samples.

    Args:
        input: Feature maps, `(N, C, H, W)`.
        rois: `(K, 5)`: batch index, x1, y1, x2, y2. They get no gradient.
        output_size: Bins per RoI, an int or `(h, w)`; at most 1,024 a side.
        spatial_scale: Takes RoI coordinates to the map's.
        sampling_ratio: Samples along each side of a bin, at most 128. With 0, `ceil` of the bin's size.
        pool_mode: "avg" or "max" over a bin's samples.
        aligned: Subtract half a pixel after scaling. If False, an RoI is at least one pixel wide.

    Returns:
        `(K, C, h, w)`, in the dtype and memory format of `input`.
    """
    return _op(input, rois, *_options(output_size, spatial_scale, sampling_ratio, pool_mode, aligned))


class RoIAlign(nn.Module):
    """`roi_align` with its options stored. `use_torchvision` is accepted and has no effect.

    As in mmcv, `out_size` and `sample_num` are other names for `output_size` and `sampling_ratio`.
    """

    @_rois.takes_older_names
    def __init__(
        self,
        output_size: _rois.OutputSize,
        spatial_scale: float = 1.0,
        sampling_ratio: int = 0,
        pool_mode: str = "avg",
        aligned: bool = True,
        use_torchvision: bool = False,
    ) -> None:
        super().__init__()
        self.output_size = _rois.as_output_size(output_size)
        self.spatial_scale = _rois.as_spatial_scale(spatial_scale)
        self.sampling_ratio = _rois.as_sampling_ratio(sampling_ratio)
        self.pool_mode = as_choice("pool_mode", pool_mode, _POOL_MODES)
        self.aligned = as_bool("aligned", aligned)
        self.use_torchvision = use_torchvision

    def forward(self, input: Tensor, rois: Tensor) -> Tensor:
        return roi_align(
            input,
            rois,
            self.output_size,
            self.spatial_scale,
            self.sampling_ratio,
            self.pool_mode,
            self.aligned,
        )

    def extra_repr(self) -> str:
        return (
            f"output_size={self.output_size}, spatial_scale={self.spatial_scale}, "
            f"sampling_ratio={self.sampling_ratio}, pool_mode={self.pool_mode}, aligned={self.aligned}"
        )
