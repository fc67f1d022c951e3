"""Features at the active sites of a grid."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mmops._sites import cells_of, check_sites
from mmops.ops import _exportable
from mmops.ops._checks import INTEGER_DTYPES, as_int, check_tensor
from mmops.ops._sparse_geometry import LARGEST_INT32, Geometry, as_spatial_shape

__all__ = ["Rulebook", "SparseConvTensor", "scatter_nd"]


def scatter_nd(indices: Tensor, updates: Tensor, shape: Sequence[int]) -> Tensor:
    """Return zeros of `shape` with `updates` written at `indices`, which must be distinct.

    Args:
        indices: `(..., D)` positions along the first `D` axes.
        updates: `(..., *shape[D:])`.
        shape: Of the result.
    """
    shape = [as_int("shape", size, 0) for size in shape]
    if indices.dim() == 0 or not 1 <= indices.shape[-1] <= len(shape):
        raise ValueError(f"indices must have 1 to {len(shape)} columns, got shape {tuple(indices.shape)}")
    check_tensor("indices", indices, indices.shape, dtypes=INTEGER_DTYPES)
    values = updates.reshape([*indices.shape[:-1], *shape[indices.shape[-1] :]])
    return updates.new_zeros(shape).index_put_(indices.long().unbind(-1), values)


class Rulebook(NamedTuple):
    """What `indice_dict` holds under a layer's key. `sparse_rulebook` describes the tensors."""

    out_indices: Tensor
    in_indices: Tensor
    sources: Tensor
    targets: Tensor
    geometry: Geometry


class SparseConvTensor:
    """A batch of grids that are zero but for some sites. Every attribute may be assigned.

    Args:
        features: `(N, C)`.
        indices: `(N, 1 + axes)` distinct sites: the sample, then the position. Kept as int32.
        spatial_shape: The grid, of 1 to 4 axes.
        batch_size: The number of samples.
        grid: Kept for mmcv's sake. No layer needs a dense grid.

    Attributes:
        indice_dict: The `Rulebook` of each `indice_key`, shared with every tensor that is made from this.
    """

    def __init__(
        self,
        features: Tensor,
        indices: Tensor,
        spatial_shape: Sequence[int],
        batch_size: int,
        grid: Tensor | None = None,
    ) -> None:
        self.features, self.indices, self.grid = features, indices, grid
        self.spatial_shape = as_spatial_shape(spatial_shape)
        self.batch_size = as_int("batch_size", batch_size, 0)
        self.indice_dict: dict[Hashable, Rulebook | None] = {}
        self.check_shapes()
        if indices.dtype == torch.int64:  # What int32 can't hold stays outside every grid.
            indices = indices.clamp(-LARGEST_INT32, LARGEST_INT32)
        self.indices = indices.int()

    def __repr__(self) -> str:
        return (
            f"SparseConvTensor(features={tuple(self.features.shape)}, spatial_shape={self.spatial_shape}, "
            f"batch_size={self.batch_size})"
        )

    def check_shapes(self) -> None:
        """Raise unless there is a row of features for each site, and a column of indices for each axis."""
        check_tensor("indices", self.indices, ("N", 1 + len(self.spatial_shape)), dtypes=INTEGER_DTYPES)
        if not isinstance(self.features, Tensor):
            raise TypeError(f"features must be a tensor, got {type(self.features).__name__}")
        check_tensor("features", self.features, (self.indices.shape[0], "C"), dtypes=[self.features.dtype])

    @property
    def spatial_size(self) -> int:
        """The number of cells of one sample."""
        return math.prod(as_spatial_shape(self.spatial_shape))

    @property
    def sparity(self) -> float:
        """The share of the cells that are active, under mmcv's spelling."""
        return self.indices.shape[0] / max(self.spatial_size * self.batch_size, 1)

    def find_indice_pair(self, key: Hashable) -> Rulebook | None:
        """Return the rulebook that a layer left under `key`, if any."""
        return self.indice_dict.get(key)

    def replace_feature(self, features: Tensor) -> SparseConvTensor:
        """Return a tensor with the same sites and other features."""
        return self.with_sites(features, self.indices, self.spatial_shape)

    def with_sites(self, features: Tensor, indices: Tensor, spatial_shape: Sequence[int]) -> SparseConvTensor:
        """Return a tensor of the same batch, which shares this one's `indice_dict`."""
        made = SparseConvTensor(features, indices, spatial_shape, self.batch_size, self.grid)
        made.indice_dict = self.indice_dict
        return made

    def dense(self, channels_first: bool = True) -> Tensor:
        """Return the contiguous `(B, C, *spatial_shape)`, or `(B, *spatial_shape, C)`."""
        self.check_shapes()
        batch, shape, channels = self.batch_size, as_spatial_shape(self.spatial_shape), self.features.shape[1]
        if _can_read(self.indices):
            check_sites(self.indices, batch, shape)
        indices = self.indices.to(self.features.device)
        if not channels_first or _exportable.for_onnx():
            dense = scatter_nd(indices, self.features, [batch, *shape, channels])
            return (
                dense.permute(0, len(shape) + 1, *range(1, len(shape) + 1)).contiguous()
                if channels_first
                else dense
            )
        dense = self.features.new_zeros(batch, channels, math.prod(shape))
        dense[indices[:, 0].long(), :, cells_of(indices, shape)] = self.features
        return dense.view(batch, channels, *shape)


def _can_read(indices: Tensor) -> bool:
    """Tell whether the values are at hand, so that a check neither stalls a stream nor breaks a graph."""
    return not torch.compiler.is_compiling() and indices.is_cpu and type(indices) is Tensor
