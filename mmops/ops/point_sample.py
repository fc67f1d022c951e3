"""Sampling feature maps at points (Kirillov et al., PointRend, 2020)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmops.layout._functions import takes_layouts
from mmops.ops import _rois
from mmops.ops._checks import as_bool, as_map_size, as_pair, as_size, check_tensor

__all__ = [
    "SimpleRoIAlign",
    "abs_img_point_to_rel_img_point",
    "bilinear_grid_sample",
    "denormalize",
    "generate_grid",
    "normalize",
    "point_sample",
    "rel_roi_point_to_abs_img_point",
    "rel_roi_point_to_rel_img_point",
]


@takes_layouts("NC...", input="NCHW", points="N...")
def point_sample(input: Tensor, points: Tensor, align_corners: bool = False, **kwargs: Any) -> Tensor:
    """Sample each map at its own points, bilinearly and with zeros outside.

    Args:
        input: Feature maps, `(N, C, H, W)`.
        points: `(N, P, 2)` or `(N, rows, columns, 2)`: x and y, where 0..1 spans the map.
        align_corners: 0 and 1 are the centres of the outermost pixels, not their outer edges.
        kwargs: `mode` and `padding_mode`, as for `torch.nn.functional.grid_sample`.

    Returns:
        `(N, C, P)` or `(N, C, rows, columns)`, in the dtype of `input`. A point that is not finite gives NaN.
    """
    check_tensor("input", input, ("N", "C", "H", "W"))
    is_grid = isinstance(points, Tensor) and points.dim() == 4
    check_tensor(
        "points", points, (input.shape[0], *(("rows", "columns") if is_grid else ("P",)), 2), beside=input
    )
    grid = denormalize((points if is_grid else points.unsqueeze(2)).to(_wide_dtype(input, points)))
    samples = _sample(input, grid, align_corners, **kwargs)
    return samples if is_grid else samples.squeeze(3)


@takes_layouts("NCHW", im="NCHW", grid="NHW?")
def bilinear_grid_sample(im: Tensor, grid: Tensor, align_corners: bool = False) -> Tensor:
    """Sample `(N, C, H, W)` maps at a `(N, rows, columns, 2)` grid on which -1..1 spans the map.

    It is `torch.nn.functional.grid_sample` with zeros outside, and NaN for a point that is not finite.
    """
    check_tensor("im", im, ("N", "C", "H", "W"))
    check_tensor("grid", grid, (im.shape[0], "rows", "columns", 2), beside=im)
    return _sample(im, grid.to(_wide_dtype(im, grid)), align_corners)


def _sample(input: Tensor, grid: Tensor, align_corners: bool, **kwargs: Any) -> Tensor:
    # What grid_sample makes of NaN depends on the device and the mode. So it gets a point outside the map
    # instead, and the NaN is added to its result.
    zero_or_nan = torch.add(*grid.detach().unbind(3)).mul_(0)
    grid, align_corners = grid.nan_to_num(-3, -3, -3), as_bool("align_corners", align_corners)
    samples = F.grid_sample(input.to(grid.dtype), grid, align_corners=align_corners, **kwargs)
    return samples.add_(zero_or_nan.unsqueeze(1)).to(input.dtype)


def normalize(grid: Tensor) -> Tensor:
    """Take coordinates from -1..1 to 0..1."""
    return (grid + 1) / 2


def denormalize(grid: Tensor) -> Tensor:
    """Take coordinates from 0..1 to -1..1."""
    return grid * 2.0 - 1


def generate_grid(num_grid: int, size: Sequence[int], device: torch.device | str | None) -> Tensor:
    """Return `(num_grid, h * w, 2)`: x and y in 0..1 of each cell's centre in an `(h, w)` grid, by rows."""
    y, x = ((torch.arange(side, device=device) + 0.5) / side for side in as_pair("size", size, 1))
    centres = torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=2).flatten(0, 1)
    return centres.expand(as_size("num_grid", num_grid, 0), -1, -1)


@takes_layouts("???", rel_roi_points="???")
def rel_roi_point_to_abs_img_point(rois: Tensor, rel_roi_points: Tensor) -> Tensor:
    """Take `(K, P, 2)` points where 0..1 spans their RoI to pixels, in float32 or wider and with no gradient.

    `rois` is `(K, 4)` as x1, y1, x2, y2; or `(K, 5)`, with a batch index first.
    """
    has_index = not (isinstance(rois, Tensor) and rois.dim() == 2 and rois.shape[1] == 4)
    check_tensor("rois", rois, ("K", 5 if has_index else 4))
    check_tensor("rel_roi_points", rel_roi_points, (rois.shape[0], "P", 2), beside=rois)
    boxes = rois.detach()[:, None, -4:].to(_wide_dtype(rois, rel_roi_points))
    return boxes[..., :2] + rel_roi_points.detach() * (boxes[..., 2:] - boxes[..., :2])


@takes_layouts("???", abs_img_points="???", img="NCHW")
def abs_img_point_to_rel_img_point(
    abs_img_points: Tensor, img: Sequence[int] | Tensor, spatial_scale: float = 1.0
) -> Tensor:
    """Scale `(K, P, 2)` pixels, and take them to where 0..1 spans `img`: a map, or its `(H, W)`."""
    check_tensor("abs_img_points", abs_img_points, ("K", "P", 2))
    if isinstance(img, Tensor) and img.dim() > 1:
        check_tensor("img", img, ("N", "C", "H", "W"), dtypes=[img.dtype])
        img = img.shape[2:]
    height, width = as_map_size("img", img)
    x, y = (abs_img_points * _rois.as_spatial_scale(spatial_scale)).unbind(2)
    return torch.stack([x / width, y / height], dim=2)


@takes_layouts("???", rel_roi_points="???", img="NCHW")
def rel_roi_point_to_rel_img_point(
    rois: Tensor, rel_roi_points: Tensor, img: Sequence[int] | Tensor, spatial_scale: float = 1.0
) -> Tensor:
    """Take points where 0..1 spans their RoI to points where it spans the map. They get no gradient.

    Args:
        rois: `(K, 4)` as x1, y1, x2, y2; or `(K, 5)`, with a batch index first.
        rel_roi_points: `(K, P, 2)`: x and y.
        img: The map, `(N, C, H, W)`, or its `(H, W)`.
        spatial_scale: Takes RoI coordinates to the map's.

    Returns:
        `(K, P, 2)`, in float32 or wider, ready for `point_sample`.
    """
    return abs_img_point_to_rel_img_point(
        rel_roi_point_to_abs_img_point(rois, rel_roi_points), img, spatial_scale
    )


class SimpleRoIAlign(nn.Module):
    """Pool each region of interest with one bilinear sample at the centre of each bin, and zeros outside.

    Takes `(N, C, H, W)` features and `(K, 5)` RoIs, and gives `(K, C, h, w)` in the order of the RoIs.

    Args:
        output_size: Bins per RoI, an int or `(h, w)`; at most 1,024 a side.
        spatial_scale: Takes RoI coordinates to the map's.
        aligned: The opposite of `point_sample`'s `align_corners`.
    """

    use_torchvision = False

    def __init__(self, output_size: _rois.OutputSize, spatial_scale: float, aligned: bool = True) -> None:
        super().__init__()
        self.output_size = _rois.as_output_size(output_size)
        self.spatial_scale = _rois.as_spatial_scale(spatial_scale)
        self.aligned = as_bool("aligned", aligned)

    @takes_layouts("NCHW", features="NCHW")
    def forward(self, features: Tensor, rois: Tensor) -> Tensor:
        check_tensor("features", features, ("N", "C", "H", "W"))
        check_tensor("rois", rois, ("K", 5), beside=features)
        if rois.is_cpu and not torch.compiler.is_compiling():
            _rois.check_batch_indices(features, rois)
        images, channels, height, width = features.shape
        dtype = _wide_dtype(features, rois)
        image, x1, y1, x2, y2 = rois.detach().to(dtype).unbind(1)
        rows, row_weights = self._neighbours(y1, y2, self.output_size[0], height)
        columns, column_weights = self._neighbours(x1, x2, self.output_size[1], width)
        known = ((image >= 0) & (image < images))[:, None, None]
        rows = rows + image[:, None, None].where(known, 0).long() * (height + 2)
        row_weights = row_weights.where(known, torch.nan)
        # A sample is a weighted sum of four channel vectors, which is what embedding_bag computes. Unlike
        # grid_sample, it serves RoIs of all images in one call, and reads memory in runs.
        pixels = F.pad(features.movedim(1, 3), (0, 0, 1, 1, 1, 1)).to(dtype).flatten(0, 2)
        corners = rows[:, :, None, :, None] * (width + 2) + columns[:, None, :, None, :]
        weights = row_weights[:, :, None, :, None] * column_weights[:, None, :, None, :]
        samples = F.embedding_bag(
            corners.reshape(-1, 4), pixels, per_sample_weights=weights.reshape(-1, 4), mode="sum"
        )
        pooled = samples.view(rois.shape[0], *self.output_size, channels).movedim(3, 1)
        return pooled.to(features.dtype).contiguous()

    def _neighbours(self, start: Tensor, end: Tensor, bins: int, size: int) -> tuple[Tensor, Tensor]:
        """Return the two pixels around each bin's centre, in a map padded by one, and their weights."""
        steps = (torch.arange(bins, dtype=start.dtype, device=start.device) + 0.5) / bins
        centres = (start[:, None] + steps * (end - start)[:, None]) * self.spatial_scale
        centres = centres - 0.5 if self.aligned else centres / size * (size - 1)
        padded = (centres + 1).clamp(0, size + 1)
        before = padded.nan_to_num().floor().clamp(max=size)
        fraction = (padded - before).where(centres.isfinite(), torch.nan)
        return torch.stack([before, before + 1], dim=2).long(), torch.stack([1 - fraction, fraction], dim=2)

    def extra_repr(self) -> str:
        return f"output_size={self.output_size}, spatial_scale={self.spatial_scale}, aligned={self.aligned}"


def _wide_dtype(first: Tensor, second: Tensor) -> torch.dtype:
    """Half precision cannot tell neighbouring pixels of a large map apart."""
    return torch.float64 if torch.float64 in (first.dtype, second.dtype) else torch.float32
