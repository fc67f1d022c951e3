"""Deformable attention as ONNX's GridSample, once for each level."""

from __future__ import annotations

import torch
from torch import Tensor

from mmops.onnx._lowering import at_least_float32, lowering, node, unknown_size


@lowering("multi_scale_deform_attn")
def multi_scale_deform_attn(
    value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor
) -> Tensor:
    value, locations, weights = at_least_float32(value, locations, weights)
    images, _, heads, channels = value.shape
    _, queries, _, levels, points = weights.shape
    planes = value.permute(0, 2, 3, 1).flatten(0, 1)
    grids = (2 * locations - 1).transpose(1, 2).flatten(0, 1)
    weights = weights.transpose(1, 2).flatten(0, 1).unsqueeze(1)
    shapes, starts = shapes.long(), starts.long()
    total = None
    for level in range(levels):
        maps = _maps_of_level(planes, starts[level : level + 1], shapes[level])
        # Its defaults are the op's rules, and have other names from opset to opset.
        samples = node("GridSample", [maps, grids[:, :, level]], (images * heads, channels, queries, points))
        weighted = (samples * weights[:, :, :, level]).sum(3)
        total = weighted if total is None else total + weighted
    assert total is not None
    return total.reshape(images, heads * channels, queries).transpose(1, 2)


def _maps_of_level(planes: Tensor, start: Tensor, shape: Tensor) -> Tensor:
    """Cut `(B, C, h, w)` out of `(B, C, S)`, by sizes that stay values in the graph, and so may vary."""
    end, last_axis = start + shape[:1] * shape[1:], start.new_full((1,), 2)
    area, *sides = [unknown_size(planes[0, 0]) for _ in range(3)]
    flat = node("Slice", [planes, start, end, last_axis], (*planes.shape[:2], area))
    return node("Reshape", [flat, torch.cat([shape.new_zeros(2), shape])], (*planes.shape[:2], *sides))
