"""Stable radix sorts, several times as quick as comparison sorts for the sizes that NMS sees."""

from __future__ import annotations

import numpy as np
from numpy import uintp

from mmops.backends.cpu._runtime.jit import kernel
from mmops.backends.cpu._runtime.memory import Array
from mmops.backends.cpu._runtime.scratch import clear, indices


def by_falling_score(scores: Array) -> Array:
    """Return the order of `argsort(descending=True, stable=True)`: NaN first, and ties by index."""
    order, keys = np.arange(len(scores)), np.empty(len(scores), np.int64)
    _falling_keys(keys, scores, scores.view(f"i{scores.itemsize}"))
    sort_by(order, keys)
    return order


def by_class(order: Array, labels: Array | None) -> tuple[Array, Array]:
    """Return `order` with each class together, stably, and where each class starts in it, then its length."""
    if labels is None:
        return order, np.array([0, len(order)])
    grouped = order.copy()
    sort_by(grouped, labels)
    keys = labels.take(grouped)
    return grouped, np.concatenate([[0], np.flatnonzero(keys[1:] != keys[:-1]) + 1, [len(order)]])


@kernel
def _falling_keys(keys: Array, scores: Array, bits: Array) -> None:
    """Fill in unsigned keys that rise as the scores fall. `bits` is the scores, viewed as integers."""
    largest = ~(-1 << 8 * bits.itemsize - 1)
    for at in range(len(keys)):
        score, magnitude = scores[at], bits[at] & largest
        keys[at] = 0 if score != score else largest + magnitude if score < 0 else largest - magnitude


@kernel
def sort_by(order: Array, keys: Array) -> None:
    """Sort `order` in place, stably, by `keys[order]` read as unsigned."""
    count, differing = len(order), 0
    width = 11 if count > 2048 else 8
    # Pairs of a key and an item go to and fro between the halves of `pairs`.
    starts, pairs, source, target = indices(1 << width), indices(4 * count), 0, 2 * count
    for at in range(count):
        pairs[2 * at], pairs[2 * at + 1] = keys[order[at]], order[at]
        differing |= pairs[2 * at] ^ pairs[0]
    for shift in range(0, 64, width):
        mask = (1 << min(width, 64 - shift)) - 1
        if (differing >> shift) & mask == 0:  # All keys share this digit.
            continue
        clear(starts)
        for at in range(source, source + 2 * count, 2):
            starts[uintp(pairs[uintp(at)] >> shift & mask)] += 2
        start = target
        for digit in range(len(starts)):
            starts[digit], start = start, start + starts[digit]
        for at in range(source, source + 2 * count, 2):
            key, item = pairs[uintp(at)], pairs[uintp(at + 1)]
            moved = starts[uintp(key >> shift & mask)]
            pairs[uintp(moved)], pairs[uintp(moved + 1)] = key, item
            starts[uintp(key >> shift & mask)] = moved + 2
        source, target = target, source
    for at in range(count):
        order[at] = pairs[uintp(source + 2 * at + 1)]
