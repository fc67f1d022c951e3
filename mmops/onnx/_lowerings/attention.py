"""Deformable attention, sampled level by level."""

from __future__ import annotations

from mmops.onnx._lowering import lowering
from mmops.onnx._lowerings._bilinear import sample_zero_padded
from mmops.onnx._value import Value


@lowering("multi_scale_deform_attn")
def multi_scale_deform_attn(
    value: Value, shapes: Value, starts: Value, locations: Value, weights: Value
) -> Value:
    """The levels' sizes stay values in the graph, and so may vary."""
    images, length, heads, channels = value.shape
    maps, points = images * heads, weights.size(4)
    planes = value.permute(0, 2, 3, 1).reshape(maps, channels, length)

    def add_level(level: Value, total: Value) -> list[Value]:
        # GridSample takes no empty map, so a level without pixels reads one, and gives it no weight.
        has_pixels = ~(shapes[level] < 1).any(0)
        height, width = shapes[level].where(has_pixels, 1).unbind(2)
        start = starts[level].where(has_pixels, 0)
        level_maps = planes[:, :, start : start + height * width].reshape(maps, channels, height, width)
        x, y = locations[:, :, :, level].permute(0, 2, 1, 3, 4).reshape(maps, -1, points, 2).unbind(2)
        samples = sample_zero_padded(level_maps, y * height.to(y.dtype) - 0.5, x * width.to(x.dtype) - 0.5)
        shares = weights[:, :, :, level].permute(0, 2, 1, 3).reshape(maps, 1, -1, points)
        return [total + (samples * shares).sum(3) * has_pixels.to(total.dtype)]

    blank = value.graph.full([maps, channels, weights.size(1)], 0, value.dtype)
    (total,) = value.graph.repeat(shapes.fixed_size(0), add_level, blank)
    return total.reshape(images, heads * channels, -1).permute(0, 2, 1)
