from collections.abc import Sequence

import torch
from torch import Tensor

from mmops.backends.reference import backend
from mmops.backends.reference._chunks import summed_dtype
from mmops.backends.reference._pooling import pixel_rows, pool_by_counts

_LOWEST = torch.finfo(torch.float32).min


@backend.kernel("rounded_roi_pool")
def rounded_roi_pool(
    input: Tensor, rois: Tensor, output_size: Sequence[int], spatial_scale: float
) -> tuple[Tensor, Tensor]:
    images, channels, height, width = input.shape
    shape, area = (len(rois), *output_size), height * width
    scaled = rois[:, 1:] * spatial_scale
    corners = scaled.trunc() + scaled.sign() * (scaled.frac().abs() >= 0.5)
    spans = corners[:, 2:] - corners[:, :2]
    valid = ((rois[:, 0] >= 0) & (rois[:, 0] < images) & spans.isfinite().all(1))[:, None]
    starts, extents = corners[:, :2].where(valid, 0), (spans + 1).clamp(min=1).where(valid, 0)
    top, rows = (each[:, :, None] for each in _spans(starts[:, 1:], extents[:, 1:], output_size[0], height))
    left, columns = (each[:, None] for each in _spans(starts[:, :1], extents[:, :1], output_size[1], width))
    corner, rows, columns = (each.expand(shape).flatten() for each in (top * width + left, rows, columns))
    origin = (rois[:, :1].where(valid, 0).long() * area).expand(-1, output_size[0] * output_size[1]).flatten()
    pixels = pixel_rows(input)
    ranked = pixels.detach().where(pixels > _LOWEST, _LOWEST)

    def find_winners(bins: Tensor, rows: int, columns: int) -> Tensor:
        """Number the pixels from 1, so that 0 stands for none."""
        down, across = (torch.arange(count, device=rois.device) for count in (rows, columns))
        at = corner[bins, None] + (down[:, None] * width + across).flatten()
        best, first = ranked.index_select(0, (origin[bins, None] + at).flatten()).view(*at.shape, -1).max(1)
        return (at.gather(1, first) + 1).where(best > _LOWEST, 0).to(pixels.dtype)

    winners = pool_by_counts(find_winners, rows, columns, pixels).long() - 1
    unbeaten = pixels.new_zeros(len(winners), 1).masked_fill((rows * columns > 0)[:, None], _LOWEST)
    pooled = pixels.gather(0, origin[:, None] + winners.clamp(min=0)).where(winners >= 0, unbeaten)
    pooled = pooled.view(*shape, channels).where(valid[:, None, None], torch.nan)
    return pooled.permute(0, 3, 1, 2).to(input.dtype), winners.view(*shape, channels).permute(
        0, 3, 1, 2
    ).int()


@rounded_roi_pool.backward(deterministic=True, stand_ins=True, differentiable=True)
def rounded_roi_pool_backward(
    grad_output: Tensor, input: Tensor, rois: Tensor, *_: object, saved: tuple[Tensor]
) -> Tensor:
    (images, channels, height, width), winners = input.shape, saved[0].flatten(2).long()
    image = rois[:, :1].nan_to_num(0, 0, 0).clamp(0, images - 1).long()
    plane = (image * channels + torch.arange(channels, device=rois.device))[:, :, None]
    at = plane * (height * width) + winners.clamp(min=0)
    gradient = grad_output.flatten(2).where(winners >= 0, 0).to(summed_dtype(input))
    sums = gradient.new_zeros(input.numel()).index_add(0, at.flatten(), gradient.flatten())
    return sums.view(input.shape).to(input.dtype)


def _spans(start: Tensor, extent: Tensor, bins: int, length: int) -> tuple[Tensor, Tensor]:
    """Return each bin's first pixel and count of pixels, along one axis."""
    edges = torch.arange(bins + 1, device=start.device, dtype=start.dtype) * (
        extent / extent.new_full((1,), bins)
    )
    first = (edges[:, :-1].floor() + start).clamp(0, length).long()
    return first, (edges[:, 1:].ceil() + start).clamp(0, length).long() - first
