"""Colour conversion in one pass, with a pixel to each lane."""

import math
from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from mmops.backends.cuda import backend
from mmops.backends.cuda._runtime.launch import blocks, index_type, kernel
from mmops.backends.cuda._runtime.tile_sizes import TILE_SIZES


@backend.kernel("convert_color", dtypes=torch.uint8)
def convert_color(x: Tensor, dim: int, weights: Sequence[int]) -> Tensor:
    sources, plane = x.shape[dim], math.prod(x.shape[dim:][1:])
    targets, pixels = len(weights) // (sources + 1), x.numel() // sources
    result = x.new_empty((*x.shape[:dim], targets, *x.shape[dim:][1:]))
    index = index_type(x.numel(), result.numel())
    block, _, warps = TILE_SIZES["convert_color"]
    _convert[blocks(pixels, block)](
        x, result, pixels, plane, tuple(weights), sources, targets, plane == 1, index, block, num_warps=warps
    )
    return result


@kernel
def _convert(
    x: tl.tensor,
    result: tl.tensor,
    pixels: tl.int64,
    plane: tl.int64,
    WEIGHTS: tl.constexpr,
    SOURCES: tl.constexpr,
    TARGETS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    INDEX: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pixel = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    inside = pixel < pixels
    stride = 1 if INTERLEAVED else plane.to(INDEX)
    first = pixel // stride * stride  # Of the pixel's own plane.
    for target in tl.static_range(TARGETS):
        total = tl.full((BLOCK,), WEIGHTS[target * (SOURCES + 1) + SOURCES] + (1 << 14), tl.int32)
        for source in tl.static_range(SOURCES):
            value = tl.load(x + first * (SOURCES - 1) + pixel + source * stride, inside, 0)
            total += value.to(tl.int32) * WEIGHTS[target * (SOURCES + 1) + source]
        value = tl.minimum(tl.maximum(total >> 15, 0), 255).to(tl.uint8)
        tl.store(result + first * (TARGETS - 1) + pixel + target * stride, value, inside)
