"""RoIAlign and DeformRoIPool as ONNX's RoiAlign."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from mmops.onnx._lowering import at_least_float32, inexpressible, lowering, node


@lowering("roi_align")
def roi_align(
    input: Tensor,
    rois: Tensor,
    output_size: Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: str = "avg",
    aligned: bool = True,
) -> Tensor:
    if pool_mode != "avg":
        reason = "RoiAlign takes the largest of a sample's four weighted pixels, not the largest sample"
        raise inexpressible("roi_align", f"pool_mode={pool_mode!r}", reason)
    input, rois = at_least_float32(input, rois)
    start, end = rois[:, 1:3], rois[:, 3:]
    if aligned and not sampling_ratio:
        end = end.maximum(start)  # An inverted RoI has no samples; a runtime would count fewer than none.
    return node(
        "RoiAlign",
        [input, torch.cat([start, end], 1), rois[:, 0].long()],
        (rois.shape[0], input.shape[1], *output_size),
        output_height=output_size[0],
        output_width=output_size[1],
        spatial_scale=float(spatial_scale),
        sampling_ratio=sampling_ratio,
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
    )


@lowering("deform_roi_pool")
def deform_roi_pool(
    input: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    output_size: Sequence[int],
    spatial_scale: float,
    sampling_ratio: int,
    gamma: float,
) -> Tensor:
    """Pool each moved bin as an RoI of its own."""
    if offset is None or offset.dim() != 4:
        return roi_align(input, rois, output_size, spatial_scale, sampling_ratio)
    rois, offset = at_least_float32(rois, offset)
    corners = (rois[:, 1:] * spatial_scale - 0.5)[:, :, None, None]
    starts, ends = [], []
    for plane, bins in enumerate(reversed(output_size)):
        extent = corners[:, plane + 2] - corners[:, plane]
        size, position = extent / bins, torch.arange(bins, dtype=rois.dtype, device=rois.device)
        start = corners[:, plane] + gamma * extent * offset[:, plane] + 0.5
        start = start + (position[:, None] if plane else position) * size
        starts.append(start)
        ends.append(start + (size if sampling_ratio else _with_the_same_samples(size, start)))
    images = rois[:, 0, None, None].expand_as(starts[0])
    moved_bins = torch.stack([images, *starts, *ends], 3).flatten(0, 2)
    pooled = roi_align(input, moved_bins, (1, 1), 1.0, sampling_ratio)
    return pooled.reshape(rois.shape[0], *output_size, input.shape[1]).permute(0, 3, 1, 2)


def _with_the_same_samples(size: Tensor, start: Tensor) -> Tensor:
    """Keep a size clear of whole numbers, since `ceil(end - start)` is rounded and counts the samples."""
    samples, rounding = size.ceil(), 2 * torch.finfo(size.dtype).eps * (start.abs() + size + 1)
    return size.maximum(samples - 1 + rounding).minimum(samples - rounding)
