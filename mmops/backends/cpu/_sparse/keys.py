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


def sorted_keys(sites: Array, fields: Fields, sizes: Array) -> tuple[Array, Array, bool]:
    """Return the keys in order, the row of each, and whether the sites are distinct and within `sizes`."""
    keys, rows, is_inside, is_rising = _sort(sites, fields, sizes)
    if is_inside and not is_rising:  # They are too long to carry their rows, or else one is repeated.
        order = keys.argsort()
        keys, rows = keys[order], rows[order]
        is_rising = (keys[1:] > keys[:-1]).all()
    return keys, rows, is_inside and is_rising


@kernel
def _sort(sites: Array, fields: Fields, sizes: Array) -> tuple[Array, Array, bool, bool]:
    count = len(sites) // len(sizes)
    keys, rows = indices(count), indices(count)
    if len(sizes) == 4:  # With a constant number of columns, sites are read as vectors.
        is_inside = _pack(keys, sites, fields, sizes, 4)
    else:
        is_inside = _pack(keys, sites, fields, sizes, len(sizes))
    key_bits, row_bits = fields.shifts[0] + _bit_length(sizes[0] - 1), _bit_length(count)
    if is_inside and key_bits + row_bits < 64 and not _is_rising(keys):
        _radix_sort(keys, rows, indices(2 << _DIGIT_BITS), key_bits, row_bits)
    else:
        for row in range(count):
            rows[row] = row
    return keys, rows, is_inside, _is_rising(keys)


@step
def _pack(keys: Array, sites: Array, fields: Fields, sizes: Array, columns: int) -> bool:
    """Fill `keys`, and tell whether every site is within `sizes`."""
    is_inside = True
    for row in range(len(keys)):
        key = 0
        for column in range(columns):
            position = int(np.uint32(sites[np.uintp(row * columns + column)]))
            key |= position << fields.shifts[column]
            is_inside &= position < sizes[column]
        keys[row] = key
    return is_inside


@step
def _is_rising(keys: Array) -> bool:
    is_rising = True
    for at in range(len(keys) - 1):
        is_rising &= keys[np.uintp(at)] < keys[np.uintp(at + 1)]
    return is_rising


@step
def _bit_length(number: int) -> int:
    bits = 0
    while number >> bits > 0:
        bits += 1
    return bits


@step
def _radix_sort(keys: Array, rows: Array, tallies: Array, key_bits: int, row_bits: int) -> None:
    """A key carries its row in its low bits, so that a pass moves one word. It also counts the next digit."""
    passes = (key_bits + _DIGIT_BITS - 1) // _DIGIT_BITS
    width = (key_bits + passes - 1) // passes
    starts, counts, mask = tallies[: 1 << width], tallies[1 << width : 2 << width], (1 << width) - 1
    source, target = keys, rows
    clear(counts)
    for row in range(len(keys)):
        counts[np.uintp(keys[row] & mask)] += 1
        keys[row] = keys[row] << row_bits | row
    for turn in range(passes):
        shift, start = row_bits + turn * width, 0
        for digit in range(len(starts)):
            starts[digit], start, counts[digit] = start, start + counts[digit], 0
        for at in range(len(keys)):
            word = source[at]
            digits = word >> shift
            place = starts[np.uintp(digits & mask)]
            target[np.uintp(place)], starts[np.uintp(digits & mask)] = word, place + 1
            if turn + 1 < passes:
                counts[np.uintp(digits >> width & mask)] += 1
        source, target = target, source
    for at in range(len(keys)):
        keys[at], rows[at] = source[at] >> row_bits, source[at] & (1 << row_bits) - 1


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
