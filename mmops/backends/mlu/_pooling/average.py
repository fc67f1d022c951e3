"""Average pooling of RoIs from NHWC maps, and its gradients. Sums are float32."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from mmops.backends.mlu._pooling.windows import Bins, Wave, outer
from mmops.backends.mlu._tiles import CHANNELS_A_TILE, too_large


def refusal(input: Tensor, rois: Tensor, output_size: Sequence[int]) -> str | None:
    bins = len(rois) * math.prod(output_size)
    return too_large(input=input.numel(), rois=rois.numel(), output=bins * input.shape[1], grid=2 * bins)


def forward(input: Tensor, bins: Bins) -> Tensor:
    maps = _channel_tiles(input)
    sums = [each.new_zeros(len(bins.valid), each.shape[1], dtype=torch.float32) for each in maps]
    for wave in bins.waves():
        weights = outer(wave.y.weight, wave.x.weight)[:, :, None]
        for pixels, total in zip(maps, sums, strict=True):
            total.index_add_(0, wave.bins, _load(pixels, wave).mul_(weights).sum(1))
    for total in sums:
        total.masked_fill_(~bins.valid[:, None], torch.nan)
    return _joined(sums, bins.shape, input.dtype)


def input_gradient(grad_output: Tensor, input: Tensor, bins: Bins) -> Tensor:
    shape = (input.shape[0], *input.shape[2:])
    upstreams = _channel_tiles(grad_output)
    sums = [each.new_zeros(math.prod(shape), each.shape[1], dtype=torch.float32) for each in upstreams]
    for wave in bins.waves():
        weights = outer(wave.y.weight, wave.x.weight)[:, :, None]
        for upstream, total in zip(upstreams, sums, strict=True):
            shares = weights * upstream.index_select(0, wave.bins)[:, None]
            total.index_add_(0, wave.pixels, shares.masked_fill_(wave.unused, 0).flatten(0, 1))
    return _joined(sums, shape, input.dtype)


def offset_gradient(grad_output: Tensor, input: Tensor, bins: Bins) -> Tensor:
    tiles = list(zip(_channel_tiles(input), _channel_tiles(grad_output), strict=True))
    total = torch.zeros_like(bins.start)
    for wave in bins.waves():
        slopes = torch.stack([outer(wave.y.weight, wave.x.slope), outer(wave.y.slope, wave.x.weight)], dim=2)
        for pixels, upstream in tiles:
            dots = _load(pixels, wave).mul_(upstream.index_select(0, wave.bins)[:, None]).sum(2, keepdim=True)
            total.index_add_(0, wave.bins, (dots.masked_fill_(wave.unused, 0) * slopes).sum(1))
    total = total.view(*bins.shape, 2) * bins.reach
    return total.where(bins.valid.view(*bins.shape, 1), 0).permute(0, 3, 1, 2)


def _channel_tiles(maps: Tensor) -> list[Tensor]:
    """Cut the channels once: torch_mlu's `index_select` would copy a strided source on every call."""
    pixels = maps.permute(0, 2, 3, 1).reshape(-1, maps.shape[1])
    return [each.contiguous() for each in pixels.split(CHANNELS_A_TILE, dim=1)]


def _load(pixels: Tensor, wave: Wave) -> Tensor:
    loaded = pixels.index_select(0, wave.pixels).view(len(wave.bins), -1, pixels.shape[1])
    return loaded.float().masked_fill_(wave.unused, 0)


def _joined(tiles: list[Tensor], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    narrowed = [each.to(dtype) for each in tiles]
    joined = torch.cat(narrowed, dim=1) if len(tiles) > 1 else narrowed[0]
    return joined.view(*shape, -1).permute(0, 3, 1, 2)
