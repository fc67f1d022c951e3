"""Sites as sorted int64 keys, with a field of bits for each column.

A field has room for the padding, so a step off the grid gives a key that no site has. A tap is then one
offset for all sites, and moving a sorted list by it leaves it sorted.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import Array
from mmops.backends.cpu._runtime.scratch import clear, indices
from mmops.backends.cpu._simd import lowest_bit

_DIGIT_BITS = 11


class Fields(NamedTuple):
    """For each column of a site, the sample first: where its field starts, and its bits from there."""

    shifts: Array
    masks: Array


class Axis(NamedTuple):
    """A layer's options along one axis, and that axis's field."""

    shift: int
    mask: int
    out_size: int
    kernel_size: int
    stride: int
    padding: int
    dilation: int
    transposed: bool


def fields_for(sizes: Sequence[int]) -> Fields:
    widths = [size.bit_length() for size in sizes]
    shifts = [sum(widths[column + 1 :]) for column in range(len(widths))]
    return Fields(np.array(shifts, np.int64), np.array([(1 << width) - 1 for width in widths], np.int64))


@kernel
def pack(keys: Array, sites: Array, fields: Fields, sizes: Array) -> bool:
    """Fill `keys`, and tell whether every site is within `sizes`."""
    columns, is_inside = len(sizes), True
    clear(keys)
    for column in range(columns):
        shift, highest = fields.shifts[column], np.uint32(0)
        for row in range(len(keys)):
            position = np.uint32(sites[np.uintp(row * columns + column)])
            keys[row] |= int(position) << shift
            highest = max(highest, position)
        is_inside &= highest < sizes[column]
    return is_inside


def is_rising(keys: Array) -> bool:
    return bool((keys[1:] > keys[:-1]).all())


def sort_keys(keys: Array) -> Array:
    """Sort in place, and return the row that each key came from."""
    key_bits, row_bits = int(keys.max()).bit_length(), len(keys).bit_length()
    if key_bits + row_bits > 63:
        rows = keys.argsort()
        keys[:] = keys[rows]
        return rows
    return _radix_sort(keys, max(key_bits, 1), row_bits)


@kernel
def _radix_sort(keys: Array, key_bits: int, row_bits: int) -> Array:
    """A key carries its row in its low bits, so that a pass moves one word."""
    passes = (key_bits + _DIGIT_BITS - 1) // _DIGIT_BITS
    width = (key_bits + passes - 1) // passes
    rows, starts, mask = indices(len(keys)), indices(1 << width), (1 << width) - 1
    source, target = keys, rows
    for row in range(len(keys)):
        keys[row] = keys[row] << row_bits | row
    for turn in range(passes):
        shift, start = row_bits + turn * width, 0
        clear(starts)
        for at in range(len(keys)):
            starts[np.uintp(source[at] >> shift & mask)] += 1
        for digit in range(len(starts)):
            starts[digit], start = start, start + starts[digit]
        for at in range(len(keys)):
            word = source[at]
            place = starts[np.uintp(word >> shift & mask)]
            target[np.uintp(place)], starts[np.uintp(word >> shift & mask)] = word, place + 1
        source, target = target, source
    for at in range(len(keys)):
        keys[at], rows[at] = source[at] >> row_bits, source[at] & (1 << row_bits) - 1
    return rows


@kernel
def unpack(sites: Array, keys: Array, fields: Fields) -> None:
    columns = len(fields.shifts)
    for row in range(len(keys)):
        for column in range(columns):
            sites[np.uintp(row * columns + column)] = (
                keys[row] >> fields.shifts[column] & fields.masks[column]
            )


@kernel
def scaled(keys: Array, fields: Fields, factors: Array) -> Array:
    """Return the keys of the sites with each column multiplied by its factor."""
    result = indices(len(keys))
    for row in range(len(keys)):
        key = 0
        for column in range(len(factors)):
            key += (keys[row] & fields.masks[column] << fields.shifts[column]) * factors[column]
        result[row] = key
    return result


@kernel
def reach_along(keys: Array, axis: Axis) -> Array:
    """Return, sorted and distinct, the keys that sorted `keys` reach through the taps of one axis.

    One axis after another, this finds a layer's output sites with no sort and no list of all candidates.
    """
    if axis.shift == 0 and axis.dilation == 1 and not axis.transposed:
        reached = indices(len(keys) * ((axis.kernel_size - 1) // axis.stride + 1))
        return reached[: _sweep(reached, keys, axis)]
    reached, moved = indices(len(keys)), indices(len(keys))
    reached = reached[: _move(reached, keys, axis, -axis.padding)]
    for tap in range(1, axis.kernel_size):
        count = _move(moved, keys, axis, tap * axis.dilation - axis.padding)
        merged = indices(len(reached) + count)
        reached = merged[: _merge(merged, reached, moved[:count])]
    return reached


@step
def _by_stride(position: int, axis: Axis) -> int:
    """Divide, rounding down. For the usual strides it is a shift."""
    power = lowest_bit(axis.stride)
    return position >> power if axis.stride == 1 << power else position // axis.stride


@step
def _sweep(reached: Array, keys: Array, axis: Axis) -> int:
    """One pass does for the last axis: each key reaches a run of outputs, and the runs come in order."""
    count, last, most = 0, -1, (axis.kernel_size - 1) // axis.stride + 1
    for row in range(len(keys)):
        position = keys[row] & axis.mask
        line, padded = keys[row] - position, position + axis.padding
        first = max(line + max(_by_stride(padded - axis.kernel_size, axis) + 1, 0), last + 1)
        end = max(line + min(_by_stride(padded, axis) + 1, axis.out_size), first)
        for more in range(most):  # Always as many, so that no branch depends on a key.
            reached[np.uintp(count + more)] = first + more
        count, last = count + end - first, end - 1
    return count


@step
def _move(moved: Array, keys: Array, axis: Axis, offset: int) -> int:
    """Write the keys of the outputs that one tap reaches, and return how many. No branch depends on a key."""
    count = 0
    for row in range(len(keys)):
        position = keys[row] >> axis.shift & axis.mask
        if axis.transposed:
            reached, is_whole = position * axis.stride + offset, True
        else:
            reached = _by_stride(position - offset, axis)
            is_whole = reached * axis.stride + offset == position
        moved[np.uintp(count)] = keys[row] + (reached - position << axis.shift)
        count += is_whole & (reached >= 0) & (reached < axis.out_size)
    return count


@step
def _merge(merged: Array, left: Array, right: Array) -> int:
    """Write the union of two sorted lists of distinct keys, and return its length."""
    count = in_left = in_right = 0
    while (in_left < len(left)) & (in_right < len(right)):
        one, other = left[np.uintp(in_left)], right[np.uintp(in_right)]
        merged[np.uintp(count)] = min(one, other)
        count, in_left, in_right = count + 1, in_left + (one <= other), in_right + (other <= one)
    rest = left[in_left:] if in_left < len(left) else right[in_right:]
    for at in range(len(rest)):
        merged[np.uintp(count + at)] = rest[at]
    return count + len(rest)
