"""Sparse convolutions (Graham et al., Submanifold Sparse Convolutional Networks, 2017; SECOND, 2018)."""

from __future__ import annotations

import copy
import math
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from mmops.ops._checks import as_int, check_tensor
from mmops.ops._sparse_convolution import sparse_convolution
from mmops.ops._sparse_geometry import MOST_AXES, Sizes, as_sizes, geometry_of
from mmops.ops._sparse_keys import inverted_rulebook, rulebook_for
from mmops.ops._sparse_weights import in_own_layout, record_layout, sparse_weight_layout
from mmops.ops.sparse_modules import SparseModule, check_input
from mmops.ops.sparse_structure import Rulebook, SparseConvTensor

__all__ = [
    "SparseConv2d",
    "SparseConv3d",
    "SparseConv4d",
    "SparseConvTranspose2d",
    "SparseConvTranspose3d",
    "SparseConvolution",
    "SparseInverseConv2d",
    "SparseInverseConv3d",
    "SubMConv2d",
    "SubMConv3d",
    "SubMConv4d",
    "sparse_convolution",
    "sparse_weight_layout",
]


class SparseConvolution(SparseModule):
    """The base of the sparse convolutions. Each equals the dense layer, read at its active sites.

    `weight` is `(*kernel_size, in_channels // groups, out_channels)`. Checkpoints in spconv 2's layout, with
    `out_channels` first, load too.

    Args:
        ndim: The grid's number of axes.
        in_channels: Of the input's features.
        out_channels: Of the output's.
        kernel_size: One number, or one for each axis; so are `stride`, `padding` and `dilation`.
        groups: As for a dense convolution, though it takes as long as one group does.
        bias: Whether to add a learned bias at the active sites.
        subm: Keep the input's sites. The kernel is centred, and `stride` and `padding` are ignored.
        output_padding: Added to the grid of a transposed layer.
        transposed: Upsample, as a dense transposed convolution does.
        inverse: Follow the links under `indice_key` backwards, to the sites that they started from.
        indice_key: Layers with one key share one rulebook, which the first of them builds.
        fused_bn: Marks a layer that `SparseSequential.fused` made. It changes nothing.
    """

    def __init__(
        self,
        ndim: int,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes = 3,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        subm: bool = False,
        output_padding: Sizes = 0,
        transposed: bool = False,
        inverse: bool = False,
        indice_key: Hashable = None,
        fused_bn: bool = False,
    ) -> None:
        super().__init__()
        self.ndim = ndim = as_int("ndim", ndim, 1, MOST_AXES)
        self.in_channels = as_int("in_channels", in_channels, 1)
        self.out_channels = as_int("out_channels", out_channels, 1)
        self.kernel_size = as_sizes("kernel_size", kernel_size, ndim, 1)
        self.stride = as_sizes("stride", stride, ndim, 1)
        self.padding = as_sizes("padding", padding, ndim, 0)
        self.dilation = as_sizes("dilation", dilation, ndim, 1)
        self.output_padding = as_sizes("output_padding", output_padding, ndim, 0)
        self.groups = as_int("groups", groups, 1)
        if self.in_channels % self.groups or self.out_channels % self.groups:
            raise ValueError(f"groups must divide {in_channels} and {out_channels} channels, got {groups}")
        self.subm, self.transposed, self.inverse = bool(subm), bool(transposed), bool(inverse)
        self.indice_key, self.fused_bn = indice_key, fused_bn
        self.conv1x1 = math.prod(self.kernel_size) == 1
        shape = (*self.kernel_size, self.in_channels // self.groups, self.out_channels)
        self.weight = nn.Parameter(torch.empty(shape))
        self.bias: Tensor | None
        self.register_parameter("bias", nn.Parameter(torch.empty(self.out_channels)) if bias else None)
        self.register_state_dict_post_hook(record_layout)
        self.reset_parameters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """mmcv pickles sizes as they were given, and no hook."""
        sizes = ("kernel_size", "stride", "padding", "dilation", "output_padding")
        super().__setstate__(state | {name: list(state[name]) for name in sizes})
        if record_layout not in self._state_dict_hooks.values():
            self.register_state_dict_post_hook(record_layout)

    def reset_parameters(self) -> None:
        """Draw as mmcv does. Its bound for the weight treats the first axis as the outputs'."""
        bound = math.prod(self.weight.shape[1:]) ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            bound = math.prod(self.weight.shape[:-1]) ** -0.5
            nn.init.uniform_(self.bias, -bound, bound)

    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        check_input(self, input, self.ndim)
        check_tensor("features", input.features, ("N", self.in_channels))
        weight, rulebook = self._weight_by_tap(), self._rulebook(input)
        if rulebook is None:
            features = input.features @ weight[0].to(input.features.dtype)
            indices, shape = input.indices, input.spatial_shape
        else:
            if rulebook.geometry.taps < weight.shape[0]:
                weight = weight[: rulebook.geometry.taps]
            features = sparse_convolution(input.features, weight, rulebook.sources, rulebook.targets)
            indices, shape = rulebook.out_indices, rulebook.geometry.out_shape
        if self.bias is not None:
            features = features + self.bias.to(features.dtype)
        return input.with_sites(features, indices, shape)

    def _weight_by_tap(self) -> Tensor:
        """Return `(taps, in_channels, out_channels)`, with zeros between the groups."""
        weight = self.weight.flatten(0, self.ndim - 1)
        if self.groups == 1:
            return weight
        blocks = weight.unflatten(2, (self.groups, -1)).transpose(2, 3)
        return blocks.diag_embed(dim1=1, dim2=3).reshape(-1, self.in_channels, self.out_channels)

    def _rulebook(self, input: SparseConvTensor) -> Rulebook | None:
        """Return the layer's links; None if each site is linked to itself alone."""
        key = self.indice_key
        if self.inverse:
            undoes_pointwise = self.conv1x1 and key in input.indice_dict and input.indice_dict[key] is None
            return None if undoes_pointwise else inverted_rulebook(input, self.kernel_size, key)
        keeps_grid = max(self.stride) == 1 and max(self.padding + self.output_padding) == 0
        if self.conv1x1 and (self.subm or keeps_grid):
            if key is not None and key not in input.indice_dict:
                input.indice_dict[key] = None  # Known to an inverse layer, and free for a larger kernel.
            return None
        kind = "submanifold" if self.subm else "transposed" if self.transposed else "regular"
        options = self.kernel_size, self.stride, self.padding, self.dilation, self.output_padding
        return rulebook_for(input, geometry_of(input.spatial_shape, *options, kind), key)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        key = prefix + "weight"
        if isinstance(state_dict.get(key), Tensor):
            is_pointwise = self.conv1x1 and (self.subm or max(self.stride) == 1)
            weight = in_own_layout(state_dict[key], self.weight.shape, is_pointwise, key, local_metadata)
            state_dict = {**state_dict, key: weight}
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args, **kwargs)

    @torch.no_grad()
    def _with_batch_norm(self, norm: nn.BatchNorm1d) -> SparseConvolution | None:
        if norm.running_mean is None or norm.running_var is None:
            return None
        scale = (norm.running_var + norm.eps).rsqrt() * (norm.weight if norm.affine else 1)
        shift = ((0 if self.bias is None else self.bias) - norm.running_mean) * scale
        fused = copy.deepcopy(self)
        fused.weight.mul_(scale)
        fused.bias = nn.Parameter((shift + (norm.bias if norm.affine else 0)).to(self.weight.dtype))
        fused.fused_bn = True
        return fused

    def extra_repr(self) -> str:
        usual = {"dilation": [1] * self.ndim, "groups": 1, "indice_key": None}
        if not self.subm:
            usual = {"stride": [1] * self.ndim, "padding": [0] * self.ndim, **usual}
        options = [f"{name}={getattr(self, name)!r}" for name in usual if getattr(self, name) != usual[name]]
        sizes = f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}"
        return ", ".join([sizes, *options, *["bias=False"] * (self.bias is None)])


class _Preset(SparseConvolution):
    """A layer whose class fixes its number of axes and its kind."""

    _NDIM: int
    _SUBM = _TRANSPOSED = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        indice_key: Hashable = None,
    ) -> None:
        options = in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias
        super().__init__(self._NDIM, *options, self._SUBM, transposed=self._TRANSPOSED, indice_key=indice_key)


class _InversePreset(SparseConvolution):
    _NDIM: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        indice_key: Hashable = None,
        bias: bool = True,
    ) -> None:
        super().__init__(
            self._NDIM, in_channels, out_channels, kernel_size, bias=bias, inverse=True, indice_key=indice_key
        )


class SparseConv3d(_Preset):
    """A convolution that is active wherever an input reaches. Rows are sorted by sample, then position."""

    _NDIM = 3


class SparseConv2d(_Preset):
    """`SparseConv3d` for grids of 2 axes."""

    _NDIM = 2


class SparseConv4d(_Preset):
    """`SparseConv3d` for grids of 4 axes."""

    _NDIM = 4


class SubMConv3d(_Preset):
    """A centred convolution that keeps its input's rows. `stride` and `padding` are ignored."""

    _NDIM, _SUBM = 3, True


class SubMConv2d(_Preset):
    """`SubMConv3d` for grids of 2 axes."""

    _NDIM, _SUBM = 2, True


class SubMConv4d(_Preset):
    """`SubMConv3d` for grids of 4 axes."""

    _NDIM, _SUBM = 4, True


class SparseConvTranspose3d(_Preset):
    """A transposed convolution that is active wherever an input reaches. Rows are sorted."""

    _NDIM, _TRANSPOSED = 3, True


class SparseConvTranspose2d(_Preset):
    """`SparseConvTranspose3d` for grids of 2 axes."""

    _NDIM, _TRANSPOSED = 2, True


class SparseInverseConv3d(_InversePreset):
    """The transpose of the layer with the same `indice_key`, back to that layer's input rows and grid."""

    _NDIM = 3


class SparseInverseConv2d(_InversePreset):
    """`SparseInverseConv3d` for grids of 2 axes."""

    _NDIM = 2
