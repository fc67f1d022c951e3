"""mmcv's low-level sparse functions. They convert its lists of pairs on each call, which the layers avoid."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mmops.ops._sparse_convolution import sparse_convolution
from mmops.ops._sparse_geometry import Sizes, regular_size, transposed_size
from mmops.ops._sparse_pairs import pairs_of, tables_of
from mmops.ops.sparse_pool import sparse_max_pool
from mmops.ops.sparse_rulebook import sparse_rulebook

__all__ = [
    "fused_indice_conv",
    "get_conv_output_size",
    "get_deconv_output_size",
    "get_indice_pairs",
    "indice_conv",
    "indice_conv_backward",
    "indice_maxpool",
    "indice_maxpool_backward",
]


def get_conv_output_size(
    input_size: Sequence[int],
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> list[int]:
    """Return a convolution's output grid. A `kernel_size` of -1 stands for the whole axis."""
    axes = zip(input_size, kernel_size, stride, padding, dilation, strict=True)
    return [1 if axis[1] == -1 else regular_size(*axis) for axis in axes]


def get_deconv_output_size(
    input_size: Sequence[int],
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    output_padding: Sequence[int],
) -> list[int]:
    """Return a transposed convolution's output grid."""
    if min(kernel_size) < 1:
        raise ValueError(f"kernel_size must be at least 1, got {kernel_size}")
    axes = zip(input_size, kernel_size, stride, padding, dilation, strict=True)
    return [transposed_size(*axis) + extra for axis, extra in zip(axes, output_padding, strict=True)]


def get_indice_pairs(
    indices: Tensor,
    batch_size: int,
    spatial_shape: Sequence[int],
    ksize: Sizes = 3,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    out_padding: Sizes = 0,
    subm: bool = False,
    transpose: bool = False,
    grid: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`sparse_rulebook` in mmcv's form. `grid` is not needed.

    Returns:
        The int32 tensors `out_indices`; `indice_pairs`, `(taps, 2, N)`, input rows over output rows and
        padded with -1; and `indice_pair_num`, `(taps,)`.
    """
    kind = "submanifold" if subm else "transposed" if transpose else "regular"
    options = ksize, stride, padding, dilation, out_padding, kind
    out_indices, _, targets = sparse_rulebook(indices, batch_size, spatial_shape, *options)
    return (out_indices, *pairs_of(targets))


def indice_conv(
    features: Tensor,
    filters: Tensor,
    indice_pairs: Tensor,
    indice_pair_num: Tensor,
    num_activate_out: int,
    inverse: bool = False,
    subm: bool = False,
) -> Tensor:
    """Convolve `(N, in)` with `(*kernel, in, out)`; with `inverse`, along the pairs backwards."""
    tables = tables_of(features, indice_pairs, indice_pair_num, num_activate_out, inverse)
    if filters.dim() < 3:
        raise ValueError(f"filters must have shape (*kernel, in, out), got {tuple(filters.shape)}")
    return sparse_convolution(features, filters.flatten(0, -3), *tables)


def fused_indice_conv(
    features: Tensor,
    filters: Tensor,
    bias: Tensor,
    indice_pairs: Tensor,
    indice_pair_num: Tensor,
    num_activate_out: int,
    inverse: bool,
    subm: bool,
) -> Tensor:
    """`indice_conv` with a bias."""
    output = indice_conv(features, filters, indice_pairs, indice_pair_num, num_activate_out, inverse)
    return output + bias.to(output.dtype)


def indice_conv_backward(
    features: Tensor,
    filters: Tensor,
    out_bp: Tensor,
    indice_pairs: Tensor,
    indice_pair_num: Tensor,
    inverse: bool = False,
    subm: bool = False,
) -> tuple[Tensor, ...]:
    """Return the gradients of `features` and `filters`, given `out_bp`, that of the output."""
    rest = indice_pairs, indice_pair_num, out_bp.shape[0], inverse
    return _gradients(indice_conv, [features, filters], rest, out_bp)


def indice_maxpool(
    features: Tensor, indice_pairs: Tensor, indice_pair_num: Tensor, num_activate_out: int
) -> Tensor:
    """Pool `(N, C)` into `(num_activate_out, C)`."""
    return sparse_max_pool(features, *tables_of(features, indice_pairs, indice_pair_num, num_activate_out))


def indice_maxpool_backward(
    features: Tensor, out_features: Tensor, out_bp: Tensor, indice_pairs: Tensor, indice_pair_num: Tensor
) -> Tensor:
    """Return the gradient of `features`, given `out_bp`, that of the output."""
    rest = indice_pairs, indice_pair_num, out_features.shape[0]
    return _gradients(indice_maxpool, [features], rest, out_bp)[0]


def _gradients(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], rest: Sequence[object], upstream: Tensor
) -> tuple[Tensor, ...]:
    with torch.enable_grad():
        leaves = [each.detach().requires_grad_() for each in inputs]
        return torch.autograd.grad(function(*leaves, *rest), leaves, upstream)
