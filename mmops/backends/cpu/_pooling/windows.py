"""Which pixels RoIs can read, so that only those of an NCHW map are transposed.

`boxes` is flat rows of image, x1, y1, x2, y2, and `offset` moves their bins, unless it is empty.
"""

from __future__ import annotations

import numpy as np
from torch import Tensor

from mmops.backends.cpu._pooling.bins import Pooling
from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import Array
from mmops.backends.cpu._simd import LANES
from mmops.backends.cpu._simd.channels_last import ALL_TILES
from mmops.backends.cpu._simd.feature_maps import Range, is_channels_last

# Below so many elements, finding the pixels that RoIs read costs more than transposing all.
_SMALL_MAP = 1 << 15


def tiles_read(
    input: Tensor, boxes: Array, offset: Array, call: Pooling, chosen: Array | None = None
) -> tuple[Array, bool]:
    """Return the flags that `as_channels_last` takes, and whether all windows together are small."""
    if is_channels_last(input) or input.numel() < _SMALL_MAP:
        return ALL_TILES, False
    if chosen is not None:
        boxes, offset = (each.reshape(len(boxes) // 5, -1)[chosen].ravel() for each in (boxes, offset))
    wanted = np.zeros(call.images * -(-call.height * call.width // LANES), np.bool_)
    return wanted, _mark_tiles(wanted, boxes, offset, call) < len(wanted) / 4


@step
def _pixel_range(one: float, other: float, scale: float, shift: float, length: int) -> Range:
    """Return a range of pixels that holds all samples between two edges, however they were rounded."""
    one, other = one * scale, other * scale
    margin = 3 + scale + abs(other - one) * shift + 1e-5 * (abs(one) + abs(other)) * (1 + shift)
    low, high = min(one, other) - margin, max(one, other) + margin
    return int(min(low, length)) if low > 0 else 0, int(max(high, 0)) if high < length else length


@step
def window_of(boxes: Array, offset: Array, roi: int, call: Pooling) -> tuple[Range, Range]:
    """Return the rows and the columns that an RoI can read."""
    per_roi, shift = 2 * call.bins_y * call.bins_x if len(offset) else 0, 0.0
    for at in range(roi * per_roi, (roi + 1) * per_roi):
        shift = max(shift, abs(offset[at] * call.gamma))
    rows = _pixel_range(boxes[5 * roi + 2], boxes[5 * roi + 4], call.scale, shift, call.height)
    return rows, _pixel_range(boxes[5 * roi + 1], boxes[5 * roi + 3], call.scale, shift, call.width)


@kernel
def _mark_tiles(wanted: Array, boxes: Array, offset: Array, call: Pooling) -> int:
    """Flag the tiles in the RoIs' windows, and return their count with repeats. After many, flag all."""
    tiles, marks = -(-call.height * call.width // LANES), 0
    for roi in range(len(boxes) // 5):
        (top, bottom), (left, right) = window_of(boxes, offset, roi, call)
        for y in range(top, bottom):
            for tile in range((y * call.width + left) // LANES, -(-(y * call.width + right) // LANES)):
                wanted[int(boxes[5 * roi]) * tiles + tile] = True
                marks += 1
        if marks > 4 * len(wanted):
            for tile in range(len(wanted)):
                wanted[tile] = True
            break
    return marks
