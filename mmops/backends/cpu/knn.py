"""Nearest neighbours, by a k-d tree in three dimensions and by brute force in any others."""

from __future__ import annotations

import torch
from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._points.clouds import as_clouds
from mmops.backends.cpu._points.exhaustive import search_all
from mmops.backends.cpu._points.packets import search_packets, suit_packets
from mmops.backends.cpu._points.search import Query, search
from mmops.backends.cpu._points.small_clouds import MOST_NEIGHBOURS, MOST_POINTS, search_small
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.memory import as_array, flat


@backend.kernel("knn", dtypes=memory.WIDE_DTYPES, memory_format=torch.preserve_format)
def knn(xyz: Tensor, centres: Tensor, k: int) -> Tensor:
    found = _nearest(xyz, centres, k, measure=False)[1] if xyz.shape[2] == 3 else search_all(xyz, centres, k)
    transposed = memory.empty((len(found), k, found.shape[1]), torch.int32)
    as_array(transposed)[:] = as_array(found).swapaxes(1, 2)  # Several times as quick as torch's copy.
    return transposed


@backend.kernel("three_nn", dtypes=memory.WIDE_DTYPES, memory_format=torch.preserve_format)
def three_nn(target: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    distances, indices = _nearest(source, target, 3, measure=True)
    return distances.to(target.dtype), indices


def _nearest(xyz: Tensor, centres: Tensor, k: int, measure: bool) -> tuple[Tensor, Tensor]:
    dtype, (clouds, rows, _) = torch.promote_types(xyz.dtype, centres.dtype), centres.shape
    indices = memory.empty((clouds, rows, k), torch.int32)
    distances = memory.empty(indices.shape if measure else (0,), dtype)
    points = as_clouds(xyz, dtype), as_clouds(centres, dtype)
    if k <= MOST_NEIGHBOURS and xyz.shape[1] <= MOST_POINTS:
        search_small(flat(indices), flat(distances), *points, k)
    elif suit_packets(k, rows, xyz.shape[1]):
        search_packets(flat(indices), flat(distances), *points, k)
    else:
        search(flat(indices), flat(distances), *points, Query(k), clouds * rows)
    return distances, indices
