"""Choosing how to average upright RoIs.

With all its channels, one RoI's window is as large as a second-level cache, so the next RoI finds none of it
there. RoIs that cover much of their maps are cut into `slabs` or `strips`, which give the same bits.
"""

from __future__ import annotations

import numpy as np
from torch import Tensor

from mmops.backends.cpu._pooling import launch, upright_average
from mmops.backends.cpu._pooling.bins import Pooling
from mmops.backends.cpu._pooling.slabs import SLAB, pool_slabs
from mmops.backends.cpu._pooling.strips import pool_strips
from mmops.backends.cpu._pooling.tap_table import list_taps, measure, runs_of
from mmops.backends.cpu._runtime.memory import Array, summed_dtype
from mmops.backends.cpu._simd.feature_maps import is_channels_last

_FEWEST_ROIS, _MOST_BINS = 32, 1024
# How many times over the RoIs must cover their maps. NCHW has to be copied anyway.
_COVER_FOR_SLABS, _COVER_FOR_STRIPS = 0.25, 1.0
_TAPS_AT_ONCE = 1 << 21


def forward(input: Tensor, rois: Tensor, offset: Tensor | None, call: Pooling) -> Tensor:
    pooled = launch.empty_result(input, rois.shape[0], call)
    pool_into(pooled, input, rois, offset, call)
    return pooled


def pool_into(
    pooled: Tensor,
    input: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    call: Pooling,
    chosen: Array | None = None,
) -> None:
    """Fill the rows of `pooled` that the `chosen` RoIs have, or all."""
    count, bins = rois.shape[0] if chosen is None else len(chosen), call.bins_y * call.bins_x
    is_large = count >= _FEWEST_ROIS and call.channels >= SLAB and bins <= _MOST_BINS
    if is_large and (bins == 1 or is_channels_last(input) == is_channels_last(pooled)):
        pool, stride, cover = (
            (pool_strips, call.channels, _COVER_FOR_STRIPS)
            if is_channels_last(input)
            else (pool_slabs, SLAB, _COVER_FOR_SLABS)
        )
        boxes, shifts = upright_average.regions_of(rois, offset)
        order, room = launch.spatial_order(boxes, call, chosen), np.empty(count, np.int64)
        pixels = measure(room, order, boxes, offset is not None, call)
        if pixels >= cover * call.images * call.height * call.width:
            for part in runs_of(np.cumsum(room) // _TAPS_AT_ONCE):
                table = list_taps(order[part], room[part], boxes, shifts, stride, summed_dtype(input), call)
                pool(pooled, input, boxes, order[part], table, call)
            return
    upright_average.pool_into(pooled, input, rois, offset, call, chosen)
