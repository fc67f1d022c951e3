"""Up to three nearest neighbours in clouds too small to divide. 16 centres measure to each point in turn."""

from __future__ import annotations

import math

from numpy import uintp

from mmops.backends.cpu._points.clouds import Clouds, is_finite, point_at, squared_length
from mmops.backends.cpu._runtime.jit import kernel
from mmops.backends.cpu._runtime.memory import Array
from mmops.backends.cpu._runtime.scratch import scratch
from mmops.backends.cpu._runtime.threads import run_parts, thread_count
from mmops.backends.cpu._simd import LANES, load, minimum, splat, store, where

MOST_POINTS, MOST_NEIGHBOURS = 128, 3
_WORK_PER_CENTRE, _WORK_PER_PAIR = 100, 2


def search_small(found: Array, distances: Array, clouds: Clouds, centres: Clouds, k: int) -> None:
    """Fill a row of k for each centre of a batch. `distances` may be empty."""
    size, rows, count = int(clouds.bounds[1]), int(centres.bounds[1]), len(centres.bounds) - 1
    threads = thread_count(count * rows * (_WORK_PER_CENTRE + _WORK_PER_PAIR * size))
    run_parts(_search, threads, count * -(-rows // LANES), found, distances, clouds, centres, k)


@kernel
def _search(
    begin: int, end: int, found: Array, distances: Array, clouds: Clouds, centres: Clouds, k: int
) -> None:
    size, rows, lanes = clouds.bounds[1], centres.bounds[1], scratch(clouds.xyz, 2 * MOST_NEIGHBOURS * LANES)
    per_cloud = -(-rows // LANES)
    for packet in range(begin, end):
        cloud, first = packet // per_cloud, packet % per_cloud * LANES
        start, count = cloud * rows + first, min(rows - first, LANES)
        for lane in range(LANES):
            lanes[lane], lanes[LANES + lane], lanes[2 * LANES + lane] = point_at(
                centres, start + min(lane, count - 1)
            )
        x, y, z = load(lanes, 0), load(lanes, LANES), load(lanes, 2 * LANES)
        d0 = d1 = d2 = splat(lanes, math.inf)
        i0 = i1 = i2 = index = splat(lanes, 0)
        for row in range(cloud * size, (cloud + 1) * size):  # In order, so that a tie never displaces.
            point = point_at(clouds, row)
            d = squared_length(x - point[0], y - point[1], z - point[2])
            if k > 1:
                i2, d2 = where(d < d1, i1, where(d < d2, index, i2)), where(d < d1, d1, minimum(d, d2))
                i1, d1 = where(d < d0, i0, where(d < d1, index, i1)), where(d < d0, d0, minimum(d, d1))
            i0, d0, index = where(d < d0, index, i0), minimum(d, d0), index + 1
        for at, vector in enumerate((i0, i1, i2, d0, d1, d2)):
            store(lanes, at * LANES, vector)
        for lane in range(count):
            for rank in range(k):
                to, of = uintp((start + lane) * k + rank), rank * LANES + lane
                found[to] = int(lanes[uintp(of)])
                if len(distances):
                    distance = math.sqrt(lanes[uintp(MOST_NEIGHBOURS * LANES + of)])
                    distances[to] = distance if is_finite(point_at(centres, start + lane)) else math.nan
