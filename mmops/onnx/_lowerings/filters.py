"""Ops that slide a window over maps."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence

from mmops.onnx._graph import stack
from mmops.onnx._lowering import lowering
from mmops.onnx._value import Value


@lowering("carafe")
def carafe(features: Value, masks: Value, kernel_size: int, groups: int, scale: int) -> Value:
    """Add up one shifted view of the features for each tap, so that no window is ever unfolded."""
    _, channels, height, width = features.shape
    border = (kernel_size // 2,) * 2
    padded = features.reshape(-1, channels // groups, 1, height, width).pad(border, border)
    cells = masks.reshape(-1, kernel_size**2, height, scale, width, scale).permute(1, 0, 3, 5, 2, 4)
    taps = cells.reshape(kernel_size**2, -1, 1, scale**2, height, width)
    windows = [slice(at, at + 1 - kernel_size or None) for at in range(kernel_size)]
    places = enumerate(itertools.product(windows, repeat=2))
    total = functools.reduce(operator.add, (padded[(..., *place)] * taps[tap] for tap, place in places))
    pixels = total.reshape(-1, scale, scale, height, width).permute(0, 3, 1, 4, 2)
    return pixels.reshape(-1, channels, height * scale, width * scale)


@lowering("correlation")
def correlation(input1: Value, input2: Value, reach: int, steps: Sequence[int]) -> Value:
    """Take a row of displacements at a time."""
    graph, (height, width), side = input1.graph, input1.shape[2:], 2 * reach + 1
    padded = input2.pad(*[(reach * step,) * 2 for step in steps])
    columns = graph.arange(side)[:, None] * steps[1] + graph.arange(width)
    tops = [row * steps[0] for row in range(side)]
    rows = [(input1[:, :, :, None] * padded[:, :, top : height + top, columns]).sum(1) for top in tops]
    return stack(rows, 1).permute(0, 1, 3, 2, 4)


@lowering("upfirdn2d")
def upfirdn2d(
    input: Value, filter: Value, up: Sequence[int], down: Sequence[int], padding: Sequence[int], gain: float
) -> Value:
    _, channels, height, width = input.shape
    pixels = input.reshape(-1, height, 1, width, 1).pad((0, up[1] - 1), (0, 0), (0, up[0] - 1))
    # In two steps, since one side may be cropped by more than there is before the other is padded.
    left, right, top, bottom = (max(each, 0) for each in padding)
    padded = pixels.reshape(-1, 1, height * up[1], width * up[0]).pad((top, bottom), (left, right))
    left, right, top, bottom = (min(each, 0) for each in padding)
    cropped = padded[:, :, -top : bottom or None, -left : right or None]
    filtered = cropped.apply("Conv", (filter * gain)[None, None], strides=[down[1], down[0]])
    return filtered.reshape(-1, channels, *filtered.shape[2:])
