"""Keeping the k points of the lowest rank, and among equals those of the lowest key."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mmops.backends.cpu._points.ranking import index_of, precede
from mmops.backends.cpu._runtime.jit import step
from mmops.backends.cpu._runtime.memory import Array
from mmops.backends.cpu._simd import LANES, lane_sum, load, splat, store, where, whole_vectors


class Candidates(NamedTuple):
    """Points that may be among the k, in any order; and the same in order, as `sort` last left them."""

    ranks: Array
    keys: Array
    sorted_ranks: Array
    sorted_keys: Array
    places: Array


@step
def sort_from(k: int) -> int:
    """Return how many candidates may gather before all but k are dropped."""
    return k + k // 2 + 4


@step
def candidate_floats(k: int) -> int:
    return 5 * (whole_vectors(sort_from(k)) + 2 * LANES)


@step
def candidates_in(floats: Array) -> Candidates:
    size = len(floats) // 5
    return Candidates(floats, floats[size:], floats[2 * size :], floats[3 * size :], floats[4 * size :])


@step
def keep_sorted(candidates: Candidates, k: int) -> tuple[float, float]:
    """Drop all but the first k of the sorted ones, and return the rank and the key to beat."""
    for at in range(0, k, LANES):
        store(candidates.ranks, at, load(candidates.sorted_ranks, at))
        store(candidates.keys, at, load(candidates.sorted_keys, at))
    return candidates.sorted_ranks[k - 1], candidates.sorted_keys[k - 1]


@step
def write_sorted(found: Array, at: int, candidates: Candidates, count: int) -> None:
    for slot in range(count):
        found[np.uintp(at + slot)] = index_of(candidates.sorted_keys[np.uintp(slot)])


@step
def sort(candidates: Candidates, count: int) -> None:
    """Count for each candidate those before it. In vectors and with no branch, that beats a heap."""
    ranks, keys, pairs = candidates.ranks, candidates.keys, 0
    store(ranks, count, splat(ranks, -1))
    for at in range(0, count, LANES):
        own, places = load(ranks, at), splat(ranks, 0)
        more = places
        for other in range(0, count - 1, 2):
            places += where(own > ranks[np.uintp(other)], splat(ranks, 1), 0)
            more += where(own > ranks[np.uintp(other + 1)], splat(ranks, 1), 0)
        places += more + where(own > ranks[count - 1], splat(ranks, count & 1), 0)
        store(candidates.places, at, places)
        pairs += int(lane_sum(places))
    if 2 * pairs != count * (count - 1):  # Some ranks are equal.
        for at in range(0, count, LANES):
            own, own_keys, places = load(ranks, at), load(keys, at), splat(ranks, 0)
            for other in range(count):
                places += where(
                    precede(splat(ranks, ranks[other]), keys[other], own, own_keys), splat(ranks, 1), 0
                )
            store(candidates.places, at, places)
    for number in range(count):
        of, to = np.uintp(number), np.uintp(int(candidates.places[np.uintp(number)]))
        candidates.sorted_ranks[to], candidates.sorted_keys[to] = ranks[of], keys[of]
