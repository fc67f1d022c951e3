"""What greedy NMS does around its kernel, for any kind of box: stopping early, and using several threads.

Threads share out classes. A single class is cut into strips, each of which gets every box whose core touches
it. A box that lies in two strips can't be kept within either, so unless it is suppressed it is deferred, and
so is each box that a deferred one would suppress. No kept box then overlaps a deferred one, and a second,
much smaller, pass decides those among themselves.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy import uintp

from mmops.backends.cpu._boxes import sorting
from mmops.backends.cpu._boxes.bvh import Forest, Shapes, build_forest, cores_of
from mmops.backends.cpu._boxes.upright import BOX_FIELDS
from mmops.backends.cpu._runtime.jit import kernel
from mmops.backends.cpu._runtime.memory import Array
from mmops.backends.cpu._runtime.threads import thread_count

# A box's fate. Of two from different strips, the larger holds.
KEPT, DEFERRED, SUPPRESSED = range(3)
_FEWEST_TRIED = 512
# Deferred boxes do not thin each other out, so strips are for boxes that overlap no more than so many others.
_MOST_OVERLAPS = 16
_MOST_REPEATED = 0.25  # Of the boxes, in a second strip.


class Suppression(NamedTuple):
    """One kind of NMS."""

    # Called as `(fates, members, starts, forest, threads)`, with groups as `build_forest` takes them, each by
    # falling score. It sets the fate of each member, which starts as `DEFERRED` or as `KEPT`.
    run: Callable[[Array, Array, Array, Forest, int], None]
    shapes: Shapes
    work_per_box: int  # As `thread_count` takes it.
    fewest_for_tree: int
    fewest_per_strip: int


def first_kept(
    kept_of: Callable[[Array], Array], scores: Array, max_num: int, score_threshold: float = 0
) -> Array:
    """Return the kept boxes by falling score, and at most `max_num` if that is positive.

    `kept_of(order)` suppresses among some boxes by falling score. No box depends on a worse one, so under
    `max_num` only the best few are sorted and tried, and more where those are not enough.
    """
    floor = scores.dtype.type(score_threshold) if score_threshold > 0 else None
    tried = max(4 * max_num, _FEWEST_TRIED) if max_num > 0 else len(scores)
    while 3 * tried < len(scores):
        least = np.partition(scores, -tried)[-tried]
        best = np.flatnonzero(~(scores < least) if floor is None else scores >= least)  # NaN sorts first.
        if 3 * len(best) >= len(scores) or (floor is not None and not least > floor):
            break
        kept = kept_of(best[sorting.by_falling_score(scores[best])])
        if len(kept) >= max_num:
            return kept[:max_num]
        tried = 4 * len(best)
    if floor is None:
        kept = kept_of(sorting.by_falling_score(scores))
    else:
        above = np.flatnonzero(scores > floor)
        kept = kept_of(above[sorting.by_falling_score(scores[above])])
    return kept[:max_num] if max_num > 0 else kept


def suppress(nms: Suppression, order: Array, labels: Array | None) -> Array:
    """Return those boxes of `order`, which is by falling score, that are kept."""
    if labels is None and len(order) < 2 * nms.fewest_per_strip:
        return order.compress(_decide_serially(nms, order) == KEPT)
    members, starts = sorting.by_class(order, labels)
    threads = thread_count(nms.work_per_box * len(order))
    by_box = np.zeros(len(nms.shapes.boxes) // 4, np.int8)
    count = min(threads, len(order) // nms.fewest_per_strip) if len(starts) == 2 else 1
    if count > 1 and (strips := _cut_into_strips(nms, order, count)):
        members = _with_fate(DEFERRED, order, by_box, strips.members, _decide(nms, *strips, threads))
        by_box[members], fates = KEPT, _decide_serially(nms, members)
    else:
        fates = _decide(nms, members, starts, np.zeros(len(order), np.int8), threads)
    return _with_fate(KEPT, order, by_box, members, fates)


def _with_fate(fate: int, order: Array, by_box: Array, members: Array, fates: Array) -> Array:
    """Enter the members' fates in `by_box`, and return those boxes of `order` that then have this one."""
    chosen = np.empty_like(order)
    return chosen[: _choose(chosen, fate, order, by_box, members, fates)]


@kernel
def _choose(chosen: Array, fate: int, order: Array, by_box: Array, members: Array, fates: Array) -> int:
    count = 0
    for at in range(len(members)):
        by_box[uintp(members[at])] = max(by_box[uintp(members[at])], fates[at])
    for at in range(len(order)):
        chosen[uintp(count)] = order[at]
        count += by_box[uintp(order[at])] == fate
    return count


def _decide(nms: Suppression, members: Array, starts: Array, fates: Array, threads: int) -> Array:
    threads = min(threads, len(starts) - 1)
    forest = build_forest(nms.shapes, members, starts, nms.fewest_for_tree, threads)
    nms.run(fates, members, starts, forest, threads)
    return fates


def _decide_serially(nms: Suppression, order: Array) -> Array:
    return _decide(nms, order, np.array([0, len(order)]), np.zeros(len(order), np.int8), 1)


class _Strips(NamedTuple):
    members: Array
    starts: Array
    fates: Array


def _cut_into_strips(nms: Suppression, order: Array, count: int) -> _Strips | None:
    """Cut the longer axis at quantiles of a sample. Return None if the boxes are too crowded for strips."""
    stride = math.isqrt(len(order) // 4)
    # Among 2 sqrt(n) boxes there are twice as many overlapping pairs as the average box is in among all.
    if np.count_nonzero(_decide_serially(nms, order[::stride].copy())) > 2 * _MOST_OVERLAPS:
        return None
    cores = cores_of(nms.shapes, order)
    sample = cores.reshape(len(order), -1)[::stride]
    with np.errstate(all="ignore"):
        centres = np.sort(sample[:, :2] + sample[:, 2:4], 0) / 2
        spread_x, spread_y = centres[3 * len(centres) // 4] - centres[len(centres) // 4]
    xy = int(spread_y > spread_x)
    cuts = [centres[strip * len(centres) // count, xy] for strip in range(1, count)]
    bounds = np.array([-math.inf, *cuts, math.inf], cores.dtype)
    most = int((1 + _MOST_REPEATED) * len(order))
    members, fates = np.empty(most + len(order), np.int64), np.empty(most + len(order), np.int8)
    starts = np.zeros(count + 1, np.int64)
    total = _deal(members, starts, fates, order, cores[xy:], bounds, most)
    return _Strips(members[:total], starts, fates[:total]) if total <= most else None


@kernel
def _deal(
    members: Array, starts: Array, fates: Array, order: Array, cores: Array, bounds: Array, most: int
) -> int:
    """List the boxes that reach each strip, and count them, until they are more than `most`."""
    total = 0
    for strip in range(len(bounds) - 1):
        begin, end = bounds[strip], bounds[strip + 1]
        for at in range(len(order) if total <= most else 0):
            low, high = cores[uintp(BOX_FIELDS * at)], cores[uintp(BOX_FIELDS * at + 2)]
            members[uintp(total)], fates[uintp(total)] = order[at], DEFERRED * ((low <= begin) | (high > end))
            total += ((high > begin) | (strip == 0)) & (not low > end)  # NaN stays in strip 0.
        starts[strip + 1] = total
    return total


def compile_strips() -> None:
    """For `mmops warm`, whose calls have one thread and so cut no strips."""
    none = np.zeros(0, np.int64)
    for real in (np.float32, np.float64):
        _deal(none, none, none.astype(np.int8), none, none.astype(real), none.astype(real), 0)
