"""The neighbour lists of a sparse layer: which input row each tap links to each output row."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mmops._core.op import Output, index
from mmops._core.torch_op import TensorOp
from mmops.ops._checks import INTEGER_DTYPES, as_int, check_tensor
from mmops.ops._sparse_geometry import LARGEST_INT32, Geometry, Sizes, check_geometry, geometry_of

__all__ = ["sparse_rulebook"]


def _check(indices: Tensor, batch_size: int, *options: Any) -> None:
    geometry = Geometry(*options)
    check_geometry(geometry, batch_size)
    check_tensor("indices", indices, ("N", 1 + len(geometry.in_shape)), dtypes=INTEGER_DTYPES)
    if not torch.compiler.is_compiling() and type(indices) is Tensor and len(indices) > LARGEST_INT32:
        raise ValueError(f"indices must have fewer than 2^31 rows, got {indices.shape[0]}")


def _shapes(indices: Tensor, batch_size: int, *options: Any) -> tuple[tuple[int | str, ...], ...]:
    geometry, (rows, columns) = Geometry(*options), indices.shape
    out_rows = rows if geometry.kind == "submanifold" else "sites"
    return (out_rows, columns), (geometry.taps, out_rows), (geometry.taps, rows)


_op = TensorOp(
    "sparse_rulebook",
    tensors=[index("indices", "??", dtype=(torch.int32, torch.int64))],
    options=(
        "int batch_size, int[] in_shape, int[] out_shape, int[] kernel_size, int[] stride, int[] padding, "
        "int[] dilation, str kind"
    ),
    output=(Output("??", like=torch.int32), Output("??", like=torch.int32), Output("??", like=torch.int32)),
    shape=_shapes,
    check=_check,
    waits_for_host=True,
)


@_op.function
def sparse_rulebook(
    indices: Tensor,
    batch_size: int,
    spatial_shape: Sequence[int],
    kernel_size: Sizes = 3,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    output_padding: Sizes = 0,
    kind: str = "regular",
) -> tuple[Tensor, Tensor, Tensor]:
    """Find a layer's output sites, and link them to its input sites.

    Args:
        indices: `(N, 1 + axes)` distinct sites: the sample, then the position.
        batch_size: The number of samples.
        spatial_shape: The input grid, of 1 to 4 axes.
        kernel_size: As for a dense convolution: one number, or one for each axis. So are the next four.
        stride: A submanifold layer ignores it.
        padding: A submanifold layer ignores it, and is centred.
        dilation: The distance between taps.
        output_padding: For a transposed layer.
        kind: "regular" and "transposed" give every site that an input reaches, sorted by sample and
            position. "submanifold" gives the input's sites, in their order.

    Returns:
        The int32 tensors `out_indices`, `(M, 1 + axes)`; `sources`, `(taps, M)`, the input row that each tap
        of each output reads; and `targets`, `(taps, N)`, the same links from the inputs' side. Taps are in
        row-major order, and -1 stands for no link.

    Raises:
        ValueError: A site is outside the grid, or repeats another. On an accelerator a submanifold layer
            does not wait to find out: that site's sources are `N`, which makes its row NaN.
    """
    geometry = geometry_of(spatial_shape, kernel_size, stride, padding, dilation, output_padding, kind)
    return build_rulebook(indices, as_int("batch_size", batch_size, 0), geometry)


def build_rulebook(indices: Tensor, batch_size: int, geometry: Geometry) -> tuple[Tensor, Tensor, Tensor]:
    """`sparse_rulebook` for options that are already normalised."""
    return _op(indices, batch_size, *geometry)


def check_links(features: Tensor, sources: Tensor, targets: Tensor) -> None:
    """Check the shapes of what every op that applies a rulebook takes."""
    check_tensor("features", features, ("N", "C"))
    check_tensor("sources", sources, ("taps", "M"), dtypes=INTEGER_DTYPES, beside=features)
    shape = (sources.shape[0], features.shape[0])
    check_tensor("targets", targets, shape, dtypes=INTEGER_DTYPES, beside=features)
