"""Both deformable convolutions: sample a chunk of the column matrix, then multiply it by the weight."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mmops.backends.reference import backend
from mmops.backends.reference._chunks import chunks, recomputed, summed_dtype


@backend.kernel("deform_conv2d")
def deform_conv2d(input: Tensor, offset: Tensor, weight: Tensor, *options: Any) -> Tensor:
    mask = offset.new_ones(()).expand_as(offset[:, ::2])
    return modulated_deform_conv2d(input, offset, mask, weight, None, *options)


@backend.kernel("modulated_deform_conv2d")
def modulated_deform_conv2d(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    deform_groups: int,
) -> Tensor:
    batch, channels, height, width = input.shape
    out_size, kernel_size, dtype = offset.shape[2:], weight.shape[2:], summed_dtype(input)

    def undeformed(axis: int) -> Tensor:
        taps, outputs = (torch.arange(size[axis], device=input.device) for size in (kernel_size, out_size))
        return (taps[:, None] * dilation[axis] + outputs * stride[axis] - padding[axis]).to(offset.dtype)

    def by_position(tensor: Tensor) -> Tensor:
        """Take (N, deform_groups, kh, kw, h, w) to (N * h * w, taps, deform_groups)."""
        return tensor.permute(0, 4, 5, 2, 3, 1).reshape(-1, kernel_size.numel(), deform_groups)

    offset = offset.reshape(batch, deform_groups, *kernel_size, 2, *out_size)
    y = by_position(offset[:, :, :, :, 0] + undeformed(0)[:, None, :, None])
    x = by_position(offset[:, :, :, :, 1] + undeformed(1)[:, None, :])
    mask = by_position(mask.reshape(batch, deform_groups, *kernel_size, *out_size)).to(dtype)
    image = torch.arange(len(y), device=input.device)[:, None, None] // out_size.numel()

    # A row for each pixel and deform group, then one of zeros that stands for all that is outside.
    pixels = input.permute(0, 2, 3, 1).reshape(-1, channels // deform_groups).to(dtype)
    pixels = torch.cat([pixels, torch.zeros_like(pixels[:1])])
    filters = weight.to(dtype).flatten(2).unflatten(0, (groups, -1))
    output = torch.cat(
        [
            recomputed(_convolve, pixels, filters, image[part], y[part], x[part], mask[part], height, width)
            for part in chunks(len(y), kernel_size.numel() * channels)
        ]
    )
    if bias is not None:
        output = output + bias
    return output.reshape(batch, *out_size, -1).permute(0, 3, 1, 2).to(input.dtype)


def _convolve(
    pixels: Tensor,
    filters: Tensor,
    image: Tensor,
    y: Tensor,
    x: Tensor,
    mask: Tensor,
    height: int,
    width: int,
) -> Tensor:
    columns = _sample(pixels, image, y, x, height, width) * mask[..., None]
    columns = columns.flatten(2).unflatten(2, (len(filters), -1))
    return torch.einsum("ptgc,goct->pgo", columns, filters).flatten(1)


def _sample(pixels: Tensor, image: Tensor, y: Tensor, x: Tensor, height: int, width: int) -> Tensor:
    """Return (positions, taps, deform_groups, channels of one): NaN where a coordinate is not finite."""
    deform_groups = y.shape[2]
    group = torch.arange(deform_groups, device=y.device)
    finite = y.isfinite() & x.isfinite()
    near = (y > -1) & (y < height) & (x > -1) & (x < width)
    y, x = y.where(near, -2), x.where(near, -2)
    top, left = y.detach().floor(), x.detach().floor()
    down, right = (y - top).to(pixels.dtype), (x - left).to(pixels.dtype)
    samples = torch.zeros_like(down).where(finite, torch.nan)[..., None]
    for row, row_weight in ((top.long(), 1 - down), (top.long() + 1, down)):
        for column, column_weight in ((left.long(), 1 - right), (left.long() + 1, right)):
            inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
            at = (((image * height + row) * width + column) * deform_groups + group).where(
                inside, len(pixels) - 1
            )
            corner = pixels.index_select(0, at.flatten()).unflatten(0, at.shape)
            samples = samples.addcmul(corner, (row_weight * column_weight)[..., None])
    return samples
