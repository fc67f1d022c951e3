"""Greedy NMS among so few upright boxes that a tree would not pay."""

from __future__ import annotations

import numpy as np
from numpy import uintp

from mmops.backends.cpu._boxes import sorting
from mmops.backends.cpu._boxes.bvh import SLACK, TINY
from mmops.backends.cpu._boxes.sieve import ENDS, PAGE, STANDING_AT, enter_page, fill_buckets, meet_page
from mmops.backends.cpu._boxes.sorting import DIGITS, falling_key, sort_with
from mmops.backends.cpu._boxes.upright import BOX_FIELDS, iou, pack_box, packed_box, packed_boxes, read_box
from mmops.backends.cpu._runtime.handover import announce, wait_for
from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import Array
from mmops.backends.cpu._runtime.scratch import indices, scratch
from mmops.backends.cpu._runtime.threads import run_tasks, take, thread_count
from mmops.backends.cpu._simd import LANES, fma, lane_bits, lowest_bit, maximum, minimum, whole_vectors

FEWEST_FOR_SIEVE = 400
_MOST_IN_A_CLASS = 8000
_MOST_IN_VAIN = 24 * PAGE  # Where more of a page's leaves are met in vain, a tree is quicker.
_DECIDED, _REFUSED = 1, -1
_WORK_PER_BOX = 200

Memory = tuple[Array, Array, Array]  # The packed boxes, their buckets, and the sieve's words.


@kernel
def sort_and_suppress(
    order: Array,
    boxes: Array,
    scores: Array,
    labels: Array,
    threshold: float,
    offset: int,
    score_threshold: float,
    max_num: int,
) -> int:
    """Do a whole small call, where each further kernel would show. Count the kept boxes, put into `order`.

    It takes at most a `PAGE` of boxes; with `labels`, fewer than `FEWEST_FOR_SIEVE`.
    """
    floor, keys, count = scores.dtype.type(score_threshold), indices(len(order)), 0
    for box in range(len(order)):
        order[uintp(count)], keys[box] = box, falling_key(scores[box])
        count += (score_threshold <= 0) | (scores[box] > floor)
    members, slots = order[:count], whole_vectors(count)
    sort_with(members, keys, indices(2 * count), indices(DIGITS))
    memory = scratch(boxes, BOX_FIELDS * slots), scratch(boxes, ENDS * slots), indices(_word_count(count))
    _lay_out(memory, members, boxes, threshold, offset)
    _decide_page(memory, members, labels, 0, (order[:0], order[:0]), threshold, offset, max_num)
    return min(_keep_standing(memory[2], members), max_num or count)


def kept_of(order: Array, boxes: Array, labels: Array | None, threshold: float, offset: int) -> Array | None:
    """Return the kept boxes of `order`, which is by falling score; or None if they need a tree."""
    members, starts = sorting.by_class(order, labels)
    counts, pages = starts[1:] - starts[:-1], len(order) // PAGE
    most, threads = int(counts.max()), min(thread_count(_WORK_PER_BOX * len(order)), len(counts) + pages)
    # Threads share a class more cheaply here than in a tree.
    if most > _MOST_IN_A_CLASS * (1.5 if threads * most > len(order) else 1):
        return None
    members = members.copy() if members is order else members
    shared = np.zeros(pages, np.int64), np.empty(pages * LANES, np.int64)
    run_tasks(_suppress_pages, threads, counts, members, starts, *shared, most, boxes, threshold, offset)
    if counts.min() == _REFUSED:
        return None
    if len(counts) == 1:
        return members[: counts[0]]
    return members[: _merge(members, counts, starts, order, np.zeros(len(boxes) // 4, np.int8))]


@kernel
def _suppress_pages(
    queue: Array,
    counts: Array,
    members: Array,
    starts: Array,
    notices: Array,
    decided: Array,
    most: int,
    boxes: Array,
    threshold: float,
    offset: int,
) -> None:
    """A task is one page of a class, which meets the earlier pages as they are decided, and then itself.

    So threads that share a class seldom wait. Each lays the class out for itself, and hands over only the
    bits of its pages, in `decided`. The last page moves the kept members to the front and counts them.
    """
    slots = whole_vectors(most)
    memory = scratch(boxes, BOX_FIELDS * slots), scratch(boxes, ENDS * slots), indices(_word_count(most))
    standing, task, pages_before = memory[2][STANDING_AT:], take(queue), 0
    for group in range(len(counts)):
        own, row = members[starts[group] : starts[group + 1]], starts[group] // PAGE
        pages = -(-len(own) // PAGE)
        handed_over = notices[row:], decided[row * LANES :]
        if task < pages_before + pages:
            _lay_out(memory, own, boxes, threshold, offset)
        while task < pages_before + pages:
            page = task - pages_before
            in_vain = _decide_page(memory, own, own[:0], page, handed_over, threshold, offset, 0)
            if page == pages - 1:
                counts[group] = _REFUSED if in_vain == _REFUSED else _keep_standing(memory[2], own)
            elif in_vain != _REFUSED:
                _copy_page(decided[row * LANES :], standing, page)
                announce(notices, row + page, _REFUSED if in_vain > _MOST_IN_VAIN else _DECIDED)
            task = take(queue)
        pages_before += pages


@kernel
def _merge(members: Array, counts: Array, starts: Array, order: Array, is_kept: Array) -> int:
    """Gather each class's first `counts` members at the start, as `order` has them, and count them."""
    for group in range(len(counts)):
        for at in range(starts[group], starts[group] + counts[group]):
            is_kept[uintp(members[uintp(at)])] = 1
    count = 0
    for at in range(len(order)):
        members[uintp(count)] = order[at]
        count += is_kept[uintp(order[at])]
    return count


@step
def _word_count(count: int) -> int:
    return STANDING_AT + -(-count // PAGE) * LANES


@step
def _lay_out(memory: Memory, members: Array, boxes: Array, threshold: float, offset: int) -> None:
    """Pack the members, which are by falling score, and let them all stand."""
    (table, buckets, words), count = memory, len(members)
    for slot in range(whole_vectors(count)):  # Copies of the last box leave the buckets as they are.
        pack_box(table, slot, read_box(boxes, members[uintp(min(slot, count - 1))], boxes.dtype.type(offset)))
    for word in range(_word_count(count) - STANDING_AT):
        words[STANDING_AT + word] = ~(-2 << min(count - 64 * word - 1, 63)) if 64 * word < count else 0
    if count >= FEWEST_FOR_SIEVE:
        fill_buckets(buckets, table, -(-count // LANES), threshold, offset)


@step
def _decide_page(
    memory: Memory,
    members: Array,
    labels: Array,
    page: int,
    handed_over: tuple[Array, Array],
    threshold: float,
    offset: int,
    max_num: int,
) -> int:
    """Let the earlier pages suppress in `page` as they are handed over, and then that page itself.

    Return how many leaves were met in vain, or `_REFUSED` if an earlier page was.
    """
    (table, buckets, words), (notices, decided), in_vain = memory, handed_over, 0
    if len(members) < FEWEST_FOR_SIEVE:
        _meet_all_later(words[STANDING_AT:], table, members, labels, threshold, offset, max_num)
        return 0
    enter_page(words, buckets, page * PAGE, min((page + 1) * PAGE, len(members)))
    for earlier in range(page + 1):
        if earlier < page:
            if wait_for(notices, earlier) == _REFUSED:
                return _REFUSED
            _copy_page(words[STANDING_AT:], decided, earlier)
        in_vain += meet_page(words, buckets, table, earlier * PAGE, page * PAGE, threshold, offset, max_num)
    return in_vain


@step
def _copy_page(target: Array, source: Array, page: int) -> None:
    for word in range(page * LANES, (page + 1) * LANES):
        target[word] = source[word]


@step
def _keep_standing(words: Array, members: Array) -> int:
    """Move the members that stand to the front, and count them."""
    kept = 0
    for slot in range(len(members)):
        members[uintp(kept)] = members[slot]
        kept += words[STANDING_AT + (slot >> 6)] >> (slot & 63) & 1
    return kept


@step
def _meet_all_later(
    standing: Array, table: Array, members: Array, labels: Array, threshold: float, offset: int, max_num: int
) -> None:
    """Clear the bits of the suppressed boxes, until `max_num` are kept. `labels` may be empty."""
    real, kept = table.dtype.type, 0
    share = real(SLACK * threshold / (1 + threshold))
    for slot in range(len(members)):
        if not standing[slot >> 6] >> (slot & 63) & 1:
            continue
        kept += 1
        if kept == max_num:
            return
        box, later = packed_box(table, slot), 0xFFFF & -2 << (slot & 15)
        least = box.area * share - real(TINY)
        for first in range(slot & -LANES, len(members), LANES):
            others, word = packed_boxes(table, first), uintp(first >> 6)
            open_lanes, later = standing[word] >> (first & 63) & later, 0xFFFF
            # Most leaves fail this bound, which costs about half of what the IoU does.
            width = maximum(minimum(box.x2, others.x2) - maximum(box.x1, others.x1), 0)
            height = minimum(box.y2, others.y2) - maximum(box.y1, others.y1)
            if offset or open_lanes & lane_bits(width * height >= fma(others.area, share, least)):
                overlapped = open_lanes & lane_bits(iou(box, others, real(offset)) > threshold)
                unsure = overlapped if len(labels) else 0
                while unsure:
                    lane, unsure = lowest_bit(unsure), unsure & (unsure - 1)
                    other = members[uintp(first + lane)]
                    overlapped ^= (labels[uintp(other)] != labels[uintp(members[slot])]) << lane
                standing[word] ^= overlapped << (first & 63)
