"""A bounding volume hierarchy that finds which boxes may overlap a box by at least an IoU threshold.

Each group of boxes, such as a class, has a tree. Its boxes are numbered from 0, in the caller's order, and
each gets a slot. 16 slots are a leaf, which the caller packs as it likes, and a node has 16 children. A small
group has no tree: its slots are its numbers, and every leaf is found.

Two tests prune, both of which an IoU of at least `t` implies:

- The two cores touch. A core is a box less `t / (1 + t) * area / height` on the left and on the right, and
  less `t / (1 + t) * area / width` at the top and at the bottom.
- Neither area is less than `t` times the other.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from mmops.backends.cpu._boxes.spatial_order import BUCKETS, HILBERT_CURVE, Buffers, sort_spatially
from mmops.backends.cpu._boxes.upright import BOX_FIELDS, Box, read_box
from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import Array
from mmops.backends.cpu._runtime.scratch import indices
from mmops.backends.cpu._runtime.threads import run_parts, run_tasks, take, thread_count
from mmops.backends.cpu._simd import LANES, Mask, append_lanes, load

# A node is six vectors over its children: the least x1, y1 and area below each, then the most x2, y2, area.
_NODE, _MOST = 6 * LANES, 3 * LANES
_FLOATS_PER_BOX = 2  # Enough for the nodes of any group of 48 boxes or more.
_AREA = BOX_FIELDS - 1
# The tests use a threshold this much lower, which covers the rounding of an IoU.
SLACK = 1 - 1e-4
# An area or a threshold below this is rounded too coarsely for that.
TINY = 1e-30
_CHILD = 0xFFFFFFFF  # The bits of a pair that number a node or leaf. Those above number the box.
_WORK_PER_CORE = 100
_NO_SLOTS = np.zeros(0, np.int64)


class Shapes(NamedTuple):
    """What is to be searched, and for how large an overlap."""

    boxes: Array  # Flat rows of x1, y1, x2, y2.
    areas: Array  # Of the shapes, if the boxes are only their bounds. Otherwise empty.
    offset: int
    threshold: float


class Forest(NamedTuple):
    """The trees of all groups. A group has the same range of rows in each array as among the members."""

    cores: Array  # Flat rows of `Box`.
    slots: Array
    nodes: Array
    fewest: int  # Boxes in a group that has a tree.
    threshold: float


class Tree(NamedTuple):
    """Node 0 is the root, and node `n` has the children from `16 n + 1` on. Leaves follow the last node."""

    cores: Array
    slots: Array
    nodes: Array  # Empty for a group that has no tree.
    leaves: int
    first_leaf: int  # The number of leaf 0 as a child.
    threshold: float


def build_forest(shapes: Shapes, members: Array, starts: Array, fewest: float, threads: int) -> Forest:
    """Build a tree for each group of at least `fewest` boxes, which must be 48 or more.

    `members` lists the boxes of all groups. `starts` has where each group starts in it, and then its length.
    """
    count, boxes = len(members), shapes.boxes
    if count < fewest or (len(starts) > 2 and (starts[1:] - starts[:-1]).max() < fewest):
        return Forest(boxes[:0], _NO_SLOTS, boxes[:0], count + 1, 0.0)
    slots, nodes = np.empty(count, np.int64), np.empty(_FLOATS_PER_BOX * count, boxes.dtype)
    forest = Forest(cores_of(shapes, members), slots, nodes, int(fewest), shapes.threshold * SLACK)
    run_tasks(_build, threads, forest, starts, HILBERT_CURVE)
    return forest


def cores_of(shapes: Shapes, members: Array) -> Array:
    """Return flat rows of `Box`: a core, with the whole area. It is NaN for a box that overlaps nothing."""
    cores = np.empty(BOX_FIELDS * len(members), shapes.boxes.dtype)
    run_parts(_fill_cores, thread_count(_WORK_PER_CORE * len(members)), len(members), cores, shapes, members)
    return cores


@step
def tree_of(forest: Forest, first: int, count: int) -> Tree:
    """Return the tree of the group whose `count` members start at `first`."""
    leaves, first_leaf, capacity = -(-count // LANES), 1, LANES
    while capacity < leaves:
        first_leaf, capacity = first_leaf + capacity, capacity * LANES
    size = ((first_leaf + leaves - 2) // LANES + 1) * _NODE if count >= forest.fewest else 0
    nodes = forest.nodes[_FLOATS_PER_BOX * first : _FLOATS_PER_BOX * first + size]
    return Tree(
        forest.cores[BOX_FIELDS * first :], forest.slots[first:], nodes, leaves, first_leaf, forest.threshold
    )


@step
def slot_of(tree: Tree, number: int) -> int:
    return tree.slots[np.uintp(number)] if len(tree.nodes) else number


@step
def found_size(tree: Tree) -> int:
    """Return the length of the int64 array that `find_leaves` needs."""
    return tree.first_leaf + tree.leaves + LANES


@step
def start_search(found: Array) -> None:
    """Prepare that array, once for a group. Without a tree it keeps this list of all leaves."""
    for leaf in range(len(found)):
        found[leaf] = leaf


@step
def find_leaves(found: Array, tree: Tree, number: int, only_later: bool) -> tuple[int, int]:
    """Find the leaves with boxes that box `number` may overlap enough. Return their range in `found`.

    With `only_later`, boxes of lower numbers may be left out.
    """
    if len(tree.nodes) == 0:
        return number // LANES if only_later else 0, tree.leaves
    core, first_leaf = _core_of(tree, number), tree.first_leaf
    # Breadth first, with `found` as the queue. Its entries count from the first leaf, so nodes are negative.
    found[0], done, end = -first_leaf, 0, 1
    while done < end and found[np.uintp(done)] < 0:
        node, done = found[np.uintp(done)] + first_leaf, done + 1
        end = append_lanes(found, end, _children_met(tree, node, core), LANES * node + 1 - first_leaf)
    return done, end


@step
def find_pairs(found: Array, tree: Tree, count: int) -> tuple[int, int]:
    """Do what `find_leaves` does with `only_later`, for several boxes. No search then waits for another.

    `found` is `count` times `found_size` long, and begins with `count` numbers. The range that comes back
    has a pair for `split_pair` for each box and leaf, with the boxes in the same order.
    """
    done, end = 0, count
    for at in range(count):
        found[at] <<= 32
    if len(tree.nodes) == 0:
        for at in range(count):
            for leaf in range((found[at] >> 32) // LANES, tree.leaves):
                found[np.uintp(end)], end = found[at] + tree.first_leaf + leaf, end + 1
        return count, end
    while done < end and found[np.uintp(done)] & _CHILD < tree.first_leaf:
        pair, done = found[np.uintp(done)], done + 1
        met = _children_met(tree, pair & _CHILD, _core_of(tree, pair >> 32))
        end = append_lanes(found, end, met, pair + (LANES - 1) * (pair & _CHILD) + 1)
    return done, end


@step
def split_pair(tree: Tree, pair: int) -> tuple[int, int]:
    """Return the box's number and the leaf."""
    return pair >> 32, (pair & _CHILD) - tree.first_leaf


@step
def _core_of(tree: Tree, number: int) -> Box:
    cores, at = tree.cores, BOX_FIELDS * number
    x1, y1, x2 = cores[np.uintp(at)], cores[np.uintp(at + 1)], cores[np.uintp(at + 2)]
    return Box(x1, y1, x2, cores[np.uintp(at + 3)], cores[np.uintp(at + _AREA)])


@step
def _children_met(tree: Tree, node: int, core: Box) -> Mask:
    nodes, low, high = tree.nodes, node * _NODE, node * _NODE + _MOST
    touch = (load(nodes, low) <= core.x2) & (load(nodes, low + LANES) <= core.y2)
    touch &= (load(nodes, high) >= core.x1) & (load(nodes, high + LANES) >= core.y1)
    least_area, most_area = core.area * tree.threshold, core.area * (1 / tree.threshold)
    return touch & (load(nodes, low + 2 * LANES) <= most_area) & (load(nodes, high + 2 * LANES) >= least_area)


@kernel
def _fill_cores(begin: int, end: int, cores: Array, shapes: Shapes, members: Array) -> None:
    (boxes, areas, offset, threshold), real = shapes, cores.dtype.type
    usual_share = SLACK * min(threshold / (1 + threshold), 0.5)  # Of a side, taken off at either end.
    for member in range(begin, end):
        box = members[np.uintp(member)]
        x1, y1, x2, y2, _ = read_box(boxes, box, real(offset))
        width, height = x2 - x1 + real(offset), y2 - y1 + real(offset)
        area = areas[box] if len(areas) else width * height
        share = usual_share * area / (width * height) if len(areas) else usual_share
        share = (share if area > TINY else 0.0) if (width > 0) & (area > 0) & (area < math.inf) else math.nan
        dx, dy = share * width - 1e-6 * offset, share * height - 1e-6 * offset
        right, bottom = x2 + (offset - dx), y2 + (offset - dy)
        core = Box(real(x1 + dx), real(y1 + dy), real(right), real(bottom), real(area))
        for field in range(BOX_FIELDS):
            cores[np.uintp(BOX_FIELDS * member + field)] = core[field]


@step
def _fill_nodes(tree: Tree, order: Array) -> None:
    """`order` has the box in each slot, up to the first that can overlap nothing."""
    nodes = tree.nodes
    infinity = nodes.dtype.type(math.inf)
    for child in range(len(nodes) // _NODE * LANES, 0, -1):
        x1 = y1 = least = infinity
        x2 = y2 = most = -infinity
        leaf = child - tree.first_leaf
        for slot in range(max(leaf * LANES, 0), min((leaf + 1) * LANES, len(order))):
            core = _core_of(tree, order[np.uintp(slot)])
            x1, y1, least = min(x1, core.x1), min(y1, core.y1), min(least, core.area)
            x2, y2, most = max(x2, core.x2), max(y2, core.y2), max(most, core.area)
        for at in range(child * _NODE, min(child * _NODE + LANES, len(nodes))):
            x1, y1, least = min(x1, nodes[at]), min(y1, nodes[at + LANES]), min(least, nodes[at + 2 * LANES])
            at += _MOST
            x2, y2, most = max(x2, nodes[at]), max(y2, nodes[at + LANES]), max(most, nodes[at + 2 * LANES])
        bounds = x1, y1, least, x2, y2, most
        for field in range(6):
            nodes[(child - 1) // LANES * _NODE + field * LANES + (child - 1) % LANES] = bounds[field]


@kernel
def _build(queue: Array, forest: Forest, starts: Array, curve: Array) -> None:
    task = take(queue)
    while task < len(starts) - 1:
        first, count = starts[task], starts[task + 1] - starts[task]
        if count >= forest.fewest:
            tree, order, front, back = tree_of(forest, first, count), indices(count), 0, count
            for number in range(count):
                can_overlap = not math.isnan(tree.cores[BOX_FIELDS * number])
                order[np.uintp(front if can_overlap else back - 1)] = number
                front, back = front + can_overlap, back - (not can_overlap)
            buffers = Buffers(indices(count), indices(count), indices(count), indices(BUCKETS))
            sort_spatially(order[:front], tree.cores, curve, buffers)
            for slot in range(count):
                tree.slots[np.uintp(order[slot])] = slot
            _fill_nodes(tree, order[:front])
        task = take(queue)
