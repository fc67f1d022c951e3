"""Bilinear samples of maps, by the two rules for their borders."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mmops.onnx._graph import stack
from mmops.onnx._value import Value


def sample_zero_padded(maps: Value, y: Value, x: Value) -> Value:
    """Sample `(B, C, H, W)` at pixels `(B, P, Q)`, with zeros all round. Returns `(B, C, P, Q)`."""
    height, width = (maps.size(axis).to(maps.dtype) for axis in (2, 3))
    if maps.graph.opset >= 16:
        # Its defaults are this rule, and have other names from opset to opset.
        return maps.apply("GridSample", stack([(2 * x + 1) / width - 1, (2 * y + 1) / height - 1], 3))
    padded = maps.pad((1, 2), (1, 2))
    batch, channels, rows, columns = padded.shape
    pixels = padded.permute(0, 2, 3, 1).reshape(-1, channels)
    y, x = y.clamp(-1, height), x.clamp(-1, width)
    top, left = y.floor(), x.floor()
    at = (maps.graph.arange(batch)[:, None, None] * rows + top.long() + 1) * columns + left.long() + 1
    down, right = (y - top)[..., None], (x - left)[..., None]
    upper, lower = (pixels[row] * (1 - right) + pixels[row + 1] * right for row in (at, at + columns))
    return (upper * (1 - down) + lower * down).permute(0, 3, 1, 2)


def sample_clamped(maps: Value, images: Value, y: Value, x: Value) -> Value:
    """Sample as RoIAlign does: clamped up to a pixel off the map, and 0 beyond. Channels come last."""
    # RoiAlign widens an RoI to one pixel, and samples its middle.
    return average_boxes(maps, images, [x - 0.5, y - 0.5] * 2, 1)


def average_boxes(
    maps: Value, images: Value, corners: Sequence[Value], sampling_ratio: int, aligned: bool = False
) -> Value:
    """Pool boxes of one bin each. `images` and x1, y1, x2, y2 broadcast to `(K, ...)`. Channels come last."""
    rois = stack_broadcast([images, *corners])
    pooled = roi_align_node(maps, rois.reshape(-1, 5), (1, 1), 1.0, sampling_ratio, aligned)
    return pooled.reshape(-1, *rois.shape[1:-1], maps.size(1))


def stack_broadcast(columns: Sequence[Value]) -> Value:
    shape = sum(columns[1:], columns[0]).shape
    return stack([each.expand(*shape) for each in columns], -1)


def roi_align_node(
    maps: Value, rois: Value, size: Sequence[int], scale: float, sampling_ratio: int, aligned: bool
) -> Value:
    """Write RoiAlign, which can be `aligned` from opset 16 on."""
    mode: dict[str, Any] = {}
    if maps.graph.opset >= 16:
        mode["coordinate_transformation_mode"] = "half_pixel" if aligned else "output_half_pixel"
    return maps.apply(
        "RoiAlign",
        rois[:, 1:],
        rois[:, 0].long(),
        output_height=size[0],
        output_width=size[1],
        spatial_scale=float(scale),
        sampling_ratio=sampling_ratio,
        **mode,
    )
