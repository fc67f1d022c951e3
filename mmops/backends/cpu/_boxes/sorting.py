"""Stable radix sorts, several times as quick as comparison sorts for the sizes that NMS sees."""

from __future__ import annotations

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy import uintp

from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import Array
from mmops.backends.cpu._runtime.scratch import clear, indices
from mmops.backends.cpu._simd import lowest_bit
from mmops.backends.cpu._simd.codegen import Builder, Context, Lowering, Signature, Type, Typer, Value, Values

_WIDEST = 11
DIGITS = 1 << _WIDEST


def by_falling_score(scores: Array) -> Array:
    """Return the order of `argsort(descending=True, stable=True)`: NaN first, and ties by index."""
    order, keys = np.arange(len(scores)), np.empty(len(scores), np.int64)
    _falling_keys(keys, scores)
    sort_by(order, keys)
    return order


def by_class(order: Array, labels: Array | None) -> tuple[Array, Array]:
    """Return `order` with each class together, stably, and where each class starts in it, then its length."""
    if labels is None:
        return order, np.array([0, len(order)])
    grouped, starts = np.empty_like(order), np.empty(len(order) + 1, np.int64)
    if classes := _count_into_classes(grouped, starts, order, labels):
        return grouped, starts[: classes + 1]
    grouped[:] = order
    sort_by(grouped, labels)
    keys = labels.take(grouped)
    return grouped, np.concatenate([[0], np.flatnonzero(keys[1:] != keys[:-1]) + 1, [len(order)]])


@kernel
def _count_into_classes(grouped: Array, starts: Array, order: Array, labels: Array) -> int:
    """Do what `by_class` does and count the classes, if they are numbered as usual. Else return 0."""
    used, classes = 0, 0
    for at in range(len(labels)):
        used |= labels[at]
    if not 0 <= used < DIGITS:
        return 0
    places = indices(used + 1)
    clear(places)
    for at in range(len(order)):
        places[uintp(labels[uintp(order[at])])] += 1
    starts[0] = 0
    for label in range(used + 1):
        if places[label]:
            starts[classes + 1], places[label] = starts[classes] + places[label], starts[classes]
            classes += 1
    for at in range(len(order)):
        own = uintp(labels[uintp(order[at])])
        grouped[uintp(places[own])] = order[at]
        places[own] += 1
    return classes


@intrinsic
def falling_key(typer: Typer, score: Type) -> Lowering:
    """Return an unsigned key that rises as the score falls. NaN has the least, and both zeros the same."""

    def generate(context: Context, builder: Builder, _: Signature, args: Values) -> Value:
        (value,), word = args, ir.IntType(score.bitwidth)
        largest = word((1 << score.bitwidth - 1) - 1)
        magnitude = builder.and_(builder.bitcast(value, word), largest)
        is_negative = builder.fcmp_ordered("<", value, value.type(0))
        key = builder.add(largest, builder.select(is_negative, magnitude, builder.neg(magnitude)))
        key = builder.select(builder.fcmp_unordered("uno", value, value), word(0), key)
        return builder.zext(key, ir.IntType(64))

    return types.int64(score), generate


@kernel
def _falling_keys(keys: Array, scores: Array) -> None:
    for at in range(len(keys)):
        keys[at] = falling_key(scores[at])


@kernel
def sort_by(order: Array, keys: Array) -> None:
    """Sort `order`, whose entries are below 2 ** 32, in place and stably by the unsigned `keys[order]`."""
    sort_with(order, keys, indices(2 * len(order)), indices(DIGITS))


@step
def sort_with(order: Array, keys: Array, words: Array, starts: Array) -> None:
    """Do what `sort_by` does, given scratch of twice the order's length, and of `DIGITS`."""
    count, differing = len(order), 0
    widest = _WIDEST if count > DIGITS // 4 else 7
    for at in range(count):
        differing |= keys[uintp(order[at])] ^ keys[uintp(order[0])]
    while differing:
        # A word has up to 31 bits of a key above an entry. Words go to and fro between halves of their array.
        first, bits, source, target = lowest_bit(differing), 0, 0, count
        while bits < 31 and differing >> first >> bits:
            bits += 1
        differing = (differing >> first >> bits << bits << first) if first + bits < 64 else 0
        for at in range(count):
            words[at] = (keys[uintp(order[at])] >> first & (1 << bits) - 1) << 32 | order[at]
        # Digits are equally wide. One with few values would be slow, since its counts wait for each other.
        width = -(-bits // -(-bits // widest))
        mask = (1 << width) - 1
        for shift in range(32, 32 + bits, width):
            for digit in range(mask + 1):
                starts[digit] = 0
            for at in range(count):  # Meanwhile, `order` holds each word's place among those of its digit.
                own = uintp(words[uintp(source + at)] >> shift & mask)
                order[at], starts[own] = starts[own], starts[own] + 1
            start = target
            for digit in range(mask + 1):
                starts[digit], start = start, start + starts[digit]
            for at in range(count):
                word = words[uintp(source + at)]
                words[uintp(starts[uintp(word >> shift & mask)] + order[at])] = word
            source, target = target, source
        for at in range(count):
            order[at] = words[uintp(source + at)] & 0xFFFFFFFF
