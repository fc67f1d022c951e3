"""Sharing rulebooks between layers through `indice_key`."""

from __future__ import annotations

import math
import warnings
from collections.abc import Hashable

import torch

from mmops.ops._sparse_geometry import Geometry
from mmops.ops.sparse_rulebook import build_rulebook
from mmops.ops.sparse_structure import Rulebook, SparseConvTensor

# Cylinder3D follows the first of these kernels with the second, under one key. mmcv then applies the first 9
# of the 27 weights along the first kernel's links, and the published checkpoints were trained so.
_CYLINDER3D_KERNELS = ([1, 3, 3], [3, 3, 3])


def rulebook_for(input: SparseConvTensor, geometry: Geometry, key: Hashable = None) -> Rulebook:
    """Return the rulebook under `key`, after building it if it is not there."""
    rulebook = input.find_indice_pair(key)
    if rulebook is None:
        out_indices, sources, targets = build_rulebook(input.indices, input.batch_size, geometry)
        if geometry.kind == "submanifold":
            out_indices = input.indices
        device = input.features.device
        rulebook = Rulebook(out_indices, input.indices, sources.to(device), targets.to(device), geometry)
        if key is not None:
            input.indice_dict[key] = rulebook
        return rulebook
    built = rulebook.geometry
    _check_sites(input, key, rulebook.in_indices.shape[0], built.in_shape)
    if built != geometry:
        is_submanifold = built.kind == geometry.kind == "submanifold"
        if not (is_submanifold and (built.kernel_size, geometry.kernel_size) == _CYLINDER3D_KERNELS):
            _check_taps(key, built, geometry.kernel_size)
        if not torch.compiler.is_compiling():
            warnings.warn(
                f"indice_key {key!r} holds the links of {_described(built)}. As in mmcv, they also serve "
                f"{_described(geometry)}, which so differs from a dense convolution. Give it a key of its "
                "own, unless its weights were trained this way.",
                stacklevel=2,
            )
    return rulebook


def inverted_rulebook(input: SparseConvTensor, kernel_size: list[int], key: Hashable) -> Rulebook:
    """Return the rulebook under `key`, with its inputs and outputs exchanged."""
    rulebook = input.find_indice_pair(key)
    if rulebook is None:
        known = [name for name, each in input.indice_dict.items() if each is not None]
        raise ValueError(f"no earlier layer has links under indice_key {key!r}; the keys are {known}")
    built = rulebook.geometry
    _check_taps(key, built, kernel_size)
    _check_sites(input, key, rulebook.out_indices.shape[0], built.out_shape)
    options = built.kernel_size, built.stride, built.padding, built.dilation, built.kind
    geometry = Geometry(built.out_shape, built.in_shape, *options)
    return Rulebook(rulebook.in_indices, rulebook.out_indices, rulebook.targets, rulebook.sources, geometry)


def _check_taps(key: Hashable, built: Geometry, kernel_size: list[int]) -> None:
    if built.taps != math.prod(kernel_size):
        raise ValueError(
            f"indice_key {key!r} holds the links of kernel_size {built.kernel_size}, "
            f"which can't serve kernel_size {kernel_size}"
        )


def _check_sites(input: SparseConvTensor, key: Hashable, rows: int, shape: list[int]) -> None:
    if input.indices.shape[0] != rows or list(input.spatial_shape) != shape:
        raise ValueError(
            f"indice_key {key!r} holds links for {rows} sites in a grid of {shape}, "
            f"got {input.indices.shape[0]} in {list(input.spatial_shape)}"
        )


def _described(geometry: Geometry) -> str:
    steps = f", stride {geometry.stride}, padding {geometry.padding}" * (geometry.kind != "submanifold")
    return (
        f"a {geometry.kind} layer of kernel_size {geometry.kernel_size}{steps}, dilation {geometry.dilation}"
    )
