"""Rotation-invariant RoIAlign (Han et al., ReDet, 2021)."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from mmops._core.op import memory_format_of
from mmops.layout._functions import takes_layouts
from mmops.ops import _rois
from mmops.ops._checks import as_bool, as_int
from mmops.ops.roi_align_rotated import roi_align_rotated

__all__ = ["RiRoIAlignRotated", "riroi_align_rotated"]


@takes_layouts("NCHW", features="NCHW")
def riroi_align_rotated(
    features: Tensor,
    rois: Tensor,
    out_size: _rois.OutputSize,
    spatial_scale: float,
    num_samples: int = 0,
    num_orientations: int = 8,
    clockwise: bool = False,
) -> Tensor:
    """Pool as unaligned `roi_align_rotated` does, then turn each run of orientation channels with the RoI.

    Args:
        features: `(N, C, H, W)`.
        rois: `(K, 6)`: batch index, cx, cy, w, h, radians. They get no gradient.
        out_size: Bins per RoI, an int or `(h, w)`.
        spatial_scale: Takes RoI coordinates to the map's.
        num_samples: Samples along each side of a bin. With 0, `ceil` of the bin's size.
        num_orientations: Channels in a run. It must divide C.
        clockwise: The direction in which the bins turn. The channels turn the same way for both.

    Returns:
        `(K, C, h, w)`, in the dtype and memory format of `features`.
    """
    _rois.check_map_and_rois(features, rois, columns=6)
    run, channels = as_int("num_orientations", num_orientations, 1), features.shape[1]
    if channels % run != 0:
        raise ValueError(f"num_orientations must divide the {channels} channels, got {run}")
    pooled = roi_align_rotated(features, rois, out_size, spatial_scale, num_samples, False, clockwise)
    # The row of an angle that is not finite is NaN already.
    turns = rois.detach()[:, 5:].to(torch.promote_types(rois.dtype, torch.float32)) * run / (2 * math.pi)
    turns = turns.nan_to_num(0, 0, 0)
    rows = torch.arange(rois.shape[0] * channels, device=rois.device).view(rois.shape[0], channels)
    planes, source = pooled.flatten(0, 1), rows - (turns.floor() % run).long()
    first, second = (
        planes.index_select(0, (rows - rows % run + each % run).flatten()).view(pooled.shape)
        for each in (source, source + 1)
    )
    mixed = first.lerp(second, (turns - turns.floor()).to(pooled.dtype)[..., None, None])
    return mixed.contiguous(memory_format=memory_format_of(features))


class RiRoIAlignRotated(nn.Module):
    """`riroi_align_rotated` with its options stored."""

    def __init__(
        self,
        out_size: _rois.OutputSize,
        spatial_scale: float,
        num_samples: int = 0,
        num_orientations: int = 8,
        clockwise: bool = False,
    ) -> None:
        super().__init__()
        self.out_size = _rois.as_output_size(out_size)
        self.spatial_scale = _rois.as_spatial_scale(spatial_scale)
        self.num_samples = _rois.as_sampling_ratio(num_samples)
        self.num_orientations = as_int("num_orientations", num_orientations, 1)
        self.clockwise = as_bool("clockwise", clockwise)

    def forward(self, features: Tensor, rois: Tensor) -> Tensor:
        options = self.out_size, self.spatial_scale, self.num_samples, self.num_orientations, self.clockwise
        return riroi_align_rotated(features, rois, *options)

    def extra_repr(self) -> str:
        names = ("out_size", "spatial_scale", "num_samples", "num_orientations", "clockwise")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)
