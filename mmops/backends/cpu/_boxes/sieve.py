"""Greedy NMS of some thousands of boxes. Rows of bits tell which leaves of 16 a kept box must meet.

The two tests of `bvh` say that two boxes' ranges touch on each of three axes: x and y of the core, and size.
Each axis is cut into equal buckets. A bucket has a row of the boxes that begin no later, and one of those
that end no earlier, so a box's candidates are the bits that six rows share. The boxes stay in their order,
which makes this far quicker to build than a tree. But a search reads a bit for every box, and far outliers
put the others into one bucket.
"""

from __future__ import annotations

import math

from numpy import uintp

from mmops.backends.cpu._boxes.bvh import SLACK, TINY
from mmops.backends.cpu._boxes.upright import iou, packed_box, packed_boxes
from mmops.backends.cpu._runtime.jit import step
from mmops.backends.cpu._runtime.memory import Array
from mmops.backends.cpu._runtime.scratch import clear
from mmops.backends.cpu._simd import (
    LANES,
    lane_bits,
    lane_max,
    lane_min,
    load,
    lowest_bit,
    maximum,
    minimum,
    splat,
    sqrt,
    store,
    where,
)
from mmops.backends.cpu._simd.bit_rows import bit_count, merge_row, shared_groups

_BUCKETS = 32
# For each leaf there are six vectors of buckets: where its boxes begin on each axis, then where they end.
ENDS = 6
# The rows hold a page of boxes at a time, and so stay in the first cache.
PAGE = 64 * LANES
_ROW_WORDS = ENDS * _BUCKETS * LANES
# The scratch begins with the rows and the leaves of 64 boxes. A bit for each box of whole pages follows.
STANDING_AT = _ROW_WORDS + 64


@step
def meet_page(
    words: Array,
    buckets: Array,
    table: Array,
    earlier: int,
    first: int,
    threshold: float,
    offset: int,
    max_num: int,
) -> int:
    """Let the page from `earlier` on suppress in that from `first` on, which is entered and may be the same.

    It stops soon after `max_num` boxes are kept. Return how many leaves were met in vain.
    """
    standing, found, kept, in_vain = words[STANDING_AT:], words[_ROW_WORDS:STANDING_AT], 0, 0
    for word in range(earlier >> 6, earlier + PAGE >> 6):
        # Sifting for a whole word first spares each search the wait for the last IoU.
        bits, with_leaves = standing[uintp(word)], 0
        while bits:
            bit, bits = lowest_bit(bits), bits & (bits - 1)
            leaves = _sift(words, buckets, 64 * word + bit, STANDING_AT + (first >> 6))
            found[uintp(bit)] = leaves = leaves & -1 << max(64 * word + bit - first >> 4, 0)
            with_leaves |= (leaves != 0) << bit
        while with_leaves:
            bit, with_leaves = lowest_bit(with_leaves), with_leaves & (with_leaves - 1)
            slot, leaves = 64 * word + bit, found[uintp(bit)] if standing[uintp(word)] >> bit & 1 else 0
            box = packed_box(table, slot)
            while leaves:
                other, leaves = first + lowest_bit(leaves) * LANES, leaves & (leaves - 1)
                overlaps = iou(box, packed_boxes(table, other), table.dtype.type(offset))
                later = lane_bits(overlaps > threshold) & -1 << max(slot + 1 - other, 0)
                standing[uintp(other >> 6)] &= ~(later << (other & 63))
                in_vain += later == 0
        kept += bit_count(standing[uintp(word)])
        if 0 < max_num <= kept:
            break
    return in_vain


@step
def _row(end: int, bucket: int) -> int:
    """Each row holds the one before it, so those for where boxes end run backwards."""
    return (end * _BUCKETS + (bucket if end < 3 else _BUCKETS - 1 - bucket)) * LANES


@step
def _bucket(buckets: Array, slot: int, end: int) -> int:
    return int(buckets[uintp((slot & -LANES) * ENDS + end * LANES + (slot & 15))])


@step
def _sift(words: Array, buckets: Array, slot: int, wanted: int) -> int:
    """Return a bit for each leaf of the page that has a candidate for this box in the row at `wanted`."""
    rows = (
        wanted,
        _row(0, _bucket(buckets, slot, 3)),
        _row(1, _bucket(buckets, slot, 4)),
        _row(2, _bucket(buckets, slot, 5)),
        _row(3, _bucket(buckets, slot, 0)),
        _row(4, _bucket(buckets, slot, 1)),
        _row(5, _bucket(buckets, slot, 2)),
    )
    return shared_groups(words, rows)


@step
def fill_buckets(buckets: Array, table: Array, leaves: int, threshold: float, offset: int) -> None:
    """Find the buckets of packed boxes. A box that is not finite gets the first."""
    usual_share = splat(table, SLACK * min(threshold / (1 + threshold), 0.5))
    for leaf in range(leaves):
        box, at = packed_boxes(table, leaf * LANES), leaf * LANES * ENDS
        share = where(box.area > TINY, usual_share, box.area * 0)
        dx = share * (box.x2 - box.x1 + offset) - 1e-6 * offset
        dy = share * (box.y2 - box.y1 + offset) - 1e-6 * offset
        store(buckets, at, box.x1 + dx)
        store(buckets, at + LANES, box.y1 + dy)
        store(buckets, at + 2 * LANES, sqrt(box.area * (SLACK * threshold)))
        store(buckets, at + 3 * LANES, box.x2 + (offset - dx))
        store(buckets, at + 4 * LANES, box.y2 + (offset - dy))
        store(buckets, at + 5 * LANES, sqrt(box.area))
    for axis in range(3):
        least, most = splat(table, math.inf), splat(table, -math.inf)
        for at in range(axis * LANES, leaves * LANES * ENDS, 3 * LANES):
            least, most = minimum(load(buckets, at), least), maximum(load(buckets, at), most)
        start = lane_min(least)
        scale = _BUCKETS / (lane_max(most) - start)
        for at in range(axis * LANES, leaves * LANES * ENDS, 3 * LANES):
            store(buckets, at, minimum(maximum((load(buckets, at) - start) * scale, 0), _BUCKETS - 1))


@step
def enter_page(words: Array, buckets: Array, first: int, end: int) -> None:
    """Fill the rows with a page of boxes."""
    rows = words[:_ROW_WORDS]
    clear(rows)
    for slot in range(first, end):
        word, bit = slot >> 6 & LANES - 1, 1 << (slot & 63)
        for side in range(ENDS):
            rows[uintp(word + _row(side, _bucket(buckets, slot, side)))] |= bit
    for side in range(ENDS):
        start = side * _BUCKETS * LANES
        for at in range(start, start + (_BUCKETS - 1) * LANES, LANES):
            merge_row(rows, at + LANES, at)
