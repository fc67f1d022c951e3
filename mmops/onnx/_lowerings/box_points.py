"""Sampling a map at a few points of each box."""

from __future__ import annotations

from mmops.onnx._graph import cat, stack
from mmops.onnx._lowering import lowering
from mmops.onnx._lowerings._bilinear import sample_clamped
from mmops.onnx._value import Value


@lowering("border_align")
def border_align(input: Value, boxes: Value, pool_size: int) -> Value:
    """Each side's quarter of the channels is a map of its own."""
    graph, (images, channels, height, width) = input.graph, input.shape
    x1, y1, x2, y2 = boxes.permute(1, 0, 2).unbind(4)
    sides = input.reshape(-1, channels // 4, height, width)
    numbers = graph.arange(4 * images, input.dtype).reshape(1, -1, 4)

    def along(starts: list[Value], ends: list[Value], number: Value | None) -> Value:
        start, end = stack(starts, 2), stack(ends, 2)
        return end if number is None else start + number.to(start.dtype) * ((end - start) / pool_size)

    def sample(number: Value | None) -> Value:
        """None is the end itself, lest it be rounded off the map."""
        y = along([y1, y1, y2, y2], [y1, y2, y2, y1], number)
        return sample_clamped(sides, numbers, y, along([x1, x1, x2, x2], [x2, x1, x1, x2], number))

    (largest,) = graph.repeat(pool_size, lambda number, most: [most.maximum(sample(number))], sample(None))
    return largest.permute(1, 3, 0, 2)


@lowering("rotated_feature_align")
def rotated_feature_align(features: Value, boxes: Value, spatial_scale: float, points: int) -> Value:
    y, x, w, h = (boxes[..., None, :4] * spatial_scale).unbind(4)
    if points == 5:
        cos, sin = boxes[..., 4:].cos(), boxes[..., 4:].sin()
        along_w, along_h = w * w.like([0.5, -0.5, -0.5, 0.5]), h * h.like([0.5, 0.5, -0.5, -0.5])
        y = cat([y, y + along_w * sin + along_h * cos], 3)
        x = cat([x, x + along_w * cos - along_h * sin], 3)
    images = features.graph.arange(features.size(0), features.dtype)[:, None, None, None]
    return features + sample_clamped(features, images, y, x).sum(3).permute(0, 3, 1, 2)
