"""Average pooling of RoIs from NHWC maps, and its gradients. Sums are float32."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from mmops.backends.mlu._limits import too_large
from mmops.backends.mlu._pooling.windows import Bins, Entries


def refusal(input: Tensor, rois: Tensor, output_size: Sequence[int]) -> str | None:
    bins = len(rois) * math.prod(output_size)
    return too_large(input=input.numel(), rois=rois.numel(), output=bins * input.shape[1], grid=2 * bins)


def forward(input: Tensor, bins: Bins) -> Tensor:
    pixels, sums = _rows(input), _Sums(len(bins.valid), input.shape[1], input)
    for entries in bins.chunks():
        sums.add(entries.bin, entries, _weighed(pixels.index_select(0, entries.pixel), entries))
    return _as_maps(sums.total().masked_fill_(~bins.valid[:, None], torch.nan), bins.shape, input.dtype)


def gradients(
    grad_output: Tensor, input: Tensor, bins: Bins, needs_grad: Sequence[bool]
) -> tuple[Tensor | None, Tensor | None]:
    """Return those of the maps and of the offsets."""
    shape, upstream = (input.shape[0], *input.shape[2:]), _rows(grad_output)
    by_pixel = _Sums(math.prod(shape), input.shape[1], input) if needs_grad[0] else None
    by_position = _Sums(len(bins.valid), 2, input) if needs_grad[1] else None
    for entries in bins.chunks():
        rows, y, x = upstream.index_select(0, entries.bin), entries.y, entries.x
        if by_position:
            dots = _rows(input).index_select(0, entries.pixel).float().mul_(rows).sum(1, keepdim=True)
            by_position.add(
                entries.bin, entries, dots * torch.stack([y.weight * x.slope, y.slope * x.weight], 1)
            )
        if by_pixel:
            by_pixel.add(entries.pixel, entries, _weighed(rows, entries))
    grad_input = _as_maps(by_pixel.total(), shape, input.dtype) if by_pixel else None
    if not by_position:
        return grad_input, None
    grad_offset = by_position.total().view(*bins.shape, 2) * bins.reach
    return grad_input, grad_offset.where(bins.valid.view(*bins.shape, 1), 0).permute(0, 3, 1, 2)


class _Sums:
    """Rows to add to. Entries that are not used go to a further one, which spares a pass to mask them."""

    def __init__(self, rows: int, columns: int, like: Tensor) -> None:
        self._rows = like.new_zeros(rows + 1, columns, dtype=torch.float32)

    def add(self, rows: Tensor, entries: Entries, terms: Tensor) -> None:
        self._rows.index_add_(0, rows.where(entries.used, len(self._rows) - 1), terms)

    def total(self) -> Tensor:
        return self._rows[:-1]


def _rows(maps: Tensor) -> Tensor:
    return maps.permute(0, 2, 3, 1).reshape(-1, maps.shape[1])


def _weighed(rows: Tensor, entries: Entries) -> Tensor:
    return rows.float().mul_((entries.y.weight * entries.x.weight)[:, None])


def _as_maps(rows: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return rows.to(dtype).view(*shape, -1).permute(0, 3, 1, 2)
