"""Finding the points in a 3D box, in the order of their indices, without testing them all.

Along x and along y, a cloud is cut into slabs. A bitmap index of a block of points has, for each slab, a bit
for every point in an earlier slab. Four such rows give the points in a box's bounding rectangle, 64 at a
time, and only those are tested. The first and last slabs are unbounded, so any grid gives the same result.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import Array, as_array
from mmops.backends.cpu._runtime.scratch import alike, clear
from mmops.backends.cpu._runtime.threads import run_tasks, take, thread_count
from mmops.backends.cpu._simd import LANES, lowest_bit, prefetch

WORD = 64
BLOCK = WORD * WORD  # One word can then tell which words of a row have a bit.
WORK_PER_POINT = 60
_SLABS = 64
_ROWS = 2 * (_SLABS + 1)
_SAMPLED_POINTS = 256
_POINTS_AHEAD = 256
# The columns of a prepared box.
X, Y, BOTTOM, DX, DY, DZ, COS, SIN = range(8)


class Scene(NamedTuple):
    """A batch of clouds and their boxes, in one dtype.

    Attributes:
        points: `(B, N, 3)`.
        xyz: The same as `(B, 3 * N)`, whose stride the compiler knows.
        boxes: `(B, T, 8)`, with the cosine and sine for the yaw.
        grids: `(B, 2, 2)`: for x and y, where the second slab starts, and the slabs in a unit of length.
        spans: `(B, T, 2, 2)`: for x and y, the rows of an index that bound a box. Equal if it holds nothing.
    """

    points: Array
    xyz: Array
    boxes: Array
    grids: Array
    spans: Array


def prepare(points: Tensor, boxes: Tensor) -> Scene:
    """Take clouds `(B, N, 3)` and boxes `(B, T, 7)`."""
    dtype = torch.promote_types(points.dtype, boxes.dtype)
    clouds, given = as_array(points.to(dtype)), as_array(boxes.to(dtype))
    batch, count, _ = given.shape
    prepared, grids = np.empty((batch, count, 8), given.dtype), np.empty((batch, 2, 2), given.dtype)
    scene = Scene(
        clouds, clouds.reshape(batch, -1), prepared, grids, np.empty((batch, count, 2, 2), np.int32)
    )
    _prepare(scene, given)
    return scene


@step
def _slab(position: float, grid: Array) -> np.int32:
    """Never falls as `position` rises, however the steps round. NaN gives 0."""
    real = grid.dtype.type
    return np.int32(min(max(real(0), (real(position) - grid[0]) * grid[1] + real(1)), real(_SLABS - 1)))


@step
def _bounds(box: Array, axis: int) -> tuple[float, float]:
    """Return a box's extent along x or y, widened by more than `local_offsets` can be off."""
    length, width = np.float64(box[DX]), np.float64(box[DY])
    reach = (length * abs(box[COS + axis]) + width * abs(box[SIN - axis])) / 2 + (length + width) * 1e-6
    return box[axis] - reach, box[axis] + reach


@kernel
def _prepare(scene: Scene, given: Array) -> None:
    for cloud in range(len(given)):
        points, boxes = scene.points[cloud], scene.boxes[cloud]
        for at in range(len(boxes)):
            finite = True
            for column in range(7):
                boxes[at, column] = given[cloud, at, column]
                finite &= abs(boxes[at, column]) < math.inf
            yaw = np.float64(boxes[at, COS]) if finite else math.nan
            boxes[at, COS], boxes[at, SIN] = math.cos(yaw), math.sin(yaw)
        for axis in range(2):
            # Where boxes and points both are, so that one far box, or one far point, leaves the slabs thin.
            box_low, box_high, low, high = math.inf, -math.inf, math.inf, -math.inf
            for at in range(len(boxes)):
                first, last = _bounds(boxes[at], axis)
                box_low, box_high = min(box_low, first), max(box_high, last)
            for at in range(0, len(points), len(points) // _SAMPLED_POINTS + 1):
                low, high = min(low, points[at, axis]), max(high, points[at, axis])
            low, high, grid = max(low, box_low), min(high, box_high), scene.grids[cloud, axis]
            grid[0], grid[1] = low, (_SLABS - 2.01) / (high - low) if 1e-30 < high - low < 1e30 else 1.0
            for at in range(len(boxes)):
                first, last = _bounds(boxes[at], axis)
                row, span = axis * (_SLABS + 1), scene.spans[cloud, at, axis]
                span[0] = row + _slab(first, grid)
                span[1] = row + _slab(last, grid) + 1 if first <= last else span[0]


@step
def index_size(scene: Scene) -> int:
    """Return the number of int64 in the index of one block. Rows of odd length spread over the cache."""
    return _ROWS * ((min(scene.points.shape[1], BLOCK) + 63) // 64 | 1)


@step
def index_block(index: Array, slabs: Array, scene: Scene, cloud: int, block: int) -> None:
    """`slabs` is scratch for `2 * WORD` int32."""
    words, points = len(index) // _ROWS, scene.points[cloud, block * BLOCK : (block + 1) * BLOCK]
    x_grid, y_grid = scene.grids[cloud, 0], scene.grids[cloud, 1]
    clear(index)
    for first in range(0, len(points), WORD):
        xyz, count = scene.xyz[cloud, 3 * (block * BLOCK + first) :], min(len(points) - first, WORD)
        for ahead in range(3 * _POINTS_AHEAD, 3 * (_POINTS_AHEAD + WORD), LANES):
            prefetch(xyz, ahead)
        for at in range(count):  # Apart from the next loop, this one is vectorised.
            slabs[at], slabs[WORD + at] = _slab(xyz[3 * at], x_grid), _slab(xyz[3 * at + 1], y_grid)
        x_start, y_start = words + first // WORD, (_SLABS + 2) * words + first // WORD
        for at in range(count):
            index[np.uintp(x_start + slabs[at] * words)] |= 1 << at
            index[np.uintp(y_start + slabs[WORD + at] * words)] |= 1 << at
    # The rows of y start from all the points, which the difference of two rows cancels.
    for row in range(1, _ROWS):
        earlier, later = index[(row - 1) * words : row * words], index[row * words : (row + 1) * words]
        for word in range(words):
            later[word] ^= earlier[word]


def index_clouds(scene: Scene) -> Array:
    """Return the index of every block, `(B, blocks, index_size)`."""
    batch, count, _ = scene.points.shape
    indexes = np.empty((batch, -(-count // BLOCK), index_size.python(scene)), np.int64)
    run_tasks(_index_clouds, thread_count(batch * count * WORK_PER_POINT), indexes, scene)
    return indexes


@kernel
def _index_clouds(queue: Array, indexes: Array, scene: Scene) -> None:
    batch, blocks, _ = indexes.shape
    slabs, task = alike(scene.spans, 2 * WORD), take(queue)
    while task < batch * blocks:
        index_block(indexes[task // blocks, task % blocks], slabs, scene, task // blocks, task % blocks)
        task = take(queue)


@step
def local_offsets(point: Array, box: Array) -> tuple[float, float]:
    """Return how far a point is from a box's centre, along its length and its width."""
    east, north = point[0] - box[X], point[1] - box[Y]
    return east * box[COS] + north * box[SIN], north * box[COS] - east * box[SIN]


@step
def find_in_block(found: Array, index: Array, scene: Scene, cloud: int, block: int, at_box: int) -> int:
    """Write the indices of a block's points in a box to `found`, and return how many they are."""
    words, points, box = len(index) // _ROWS, scene.points[cloud], scene.boxes[cloud, at_box]
    span = scene.spans[cloud, at_box]
    left, right = index[span[0, 0] * words :], index[span[0, 1] * words :]
    near, far = index[span[1, 0] * words :], index[span[1, 1] * words :]
    length, width, bottom, top = box[DX], box[DY], box[BOTTOM], box[BOTTOM] + box[DZ]
    count = occupied = 0
    # Most words have no candidate, and a branch for each would be mispredicted.
    for word in range(min(words, WORD)):
        occupied |= int((left[word] ^ right[word]) & (near[word] ^ far[word]) != 0) << word
    while occupied:
        word, occupied = lowest_bit(occupied), occupied & (occupied - 1)
        candidates = (left[word] ^ right[word]) & (near[word] ^ far[word])
        while candidates:
            bit = lowest_bit(candidates)
            candidates ^= 1 << bit
            at = block * BLOCK + word * WORD + bit
            along, across = local_offsets(points[at], box)
            found[count], z = at, points[at, 2]
            count += (abs(along) < length / 2) & (abs(across) < width / 2) & (z >= bottom) & (z <= top)
    return count


@step
def find_in_cloud(found: Array, indexes: Array, scene: Scene, cloud: int, at_box: int, enough: int) -> int:
    """As `find_in_block`, for block after block until `enough` points are found."""
    count = 0
    for block in range(indexes.shape[1]):
        if count < enough:
            count += find_in_block(found[count:], indexes[cloud, block], scene, cloud, block, at_box)
    return count
