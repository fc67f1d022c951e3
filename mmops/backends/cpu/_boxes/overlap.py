"""The overlap of an axis-aligned box with 16 others. A box is a tuple: x1, y1, x2, y2 and its area."""

from __future__ import annotations

from typing import Any

from mmops.backends.cpu._runtime.jit import step
from mmops.backends.cpu._runtime.memory import Array
from mmops.backends.cpu._simd.vectors import LANES, load, maximum, minimum

PARTS = 5


@step
def with_area(x1: Any, y1: Any, x2: Any, y2: Any, offset: Any) -> Any:
    """Make a box from scalars or vectors. Its area is NaN if a corner is not finite."""
    diverged = (x1 - x1) + (y1 - y1) + (x2 - x2) + (y2 - y2)
    return x1, y1, x2, y2, (x2 - x1 + offset) * (y2 - y1 + offset) + diverged


@step
def read_box(boxes: Array, row: int, offset: Any) -> Any:
    return with_area(boxes[4 * row], boxes[4 * row + 1], boxes[4 * row + 2], boxes[4 * row + 3], offset)


@step
def file_box(table: Array, at: int, box: Any) -> None:
    """Put a box in a table that holds each 16 boxes as five vectors."""
    for part in range(PARTS):
        table[(at & -LANES) * PARTS + part * LANES + (at & (LANES - 1))] = box[part]


@step
def filed_box(table: Array, at: int) -> Any:
    at = (at & -LANES) * PARTS + (at & (LANES - 1))
    return table[at], table[at + LANES], table[at + 2 * LANES], table[at + 3 * LANES], table[at + 4 * LANES]


@step
def filed_boxes(table: Array, at: int) -> Any:
    """Load the 16 boxes from `at`, a multiple of 16."""
    at *= PARTS
    return (
        load(table, at),
        load(table, at + LANES),
        load(table, at + 2 * LANES),
        load(table, at + 3 * LANES),
        load(table, at + 4 * LANES),
    )


@step
def intersection(a: Any, b: Any, offset: Any) -> Any:
    width = minimum(a[2], b[2]) - maximum(a[0], b[0]) + offset
    height = minimum(a[3], b[3]) - maximum(a[1], b[1]) + offset
    return maximum(width, 0) * maximum(height, 0)


@step
def iou(a: Any, b: Any, offset: Any) -> Any:
    shared = intersection(a, b, offset)
    return shared / (a[4] + b[4] - shared)
