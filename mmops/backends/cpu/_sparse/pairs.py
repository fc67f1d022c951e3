"""Turning one tap of a rulebook's table, most of which is often -1, into a list of pairs."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from mmops.backends.cpu._runtime.jit import step
from mmops.backends.cpu._runtime.memory import Array
from mmops.backends.cpu._simd import LANES, lane_bits, lowest_bit, prefetch
from mmops.backends.cpu._simd.codegen import (
    MASK_TYPE,
    Builder,
    Context,
    Lowering,
    Signature,
    Type,
    Typer,
    Value,
    Values,
    emit_load,
)

_WORD = 64  # Entries that are looked at together, so that a branch is mispredicted once for them all.


class Sizes(NamedTuple):
    """Of a product. `width` is the output's channels in whole vectors, and `tile` the rows of one task.

    `panel` is how many of those channels are summed together. It divides `width`.
    """

    taps: int
    in_rows: int
    out_rows: int
    depth: int
    width: int
    tile: int
    panel: int


class Pairs(NamedTuple):
    """Where the two rows of each link start, in the inputs and in the outputs."""

    inputs: Array
    outputs: Array


@intrinsic
def _is_link(typer: Typer, table: Type, at: Type) -> Lowering:
    """Return the mask of `table[at : at + LANES] >= 0`."""

    def generate(context: Context, builder: Builder, _: Signature, args: Values) -> Value:
        entries = emit_load(context, builder, table, *args)
        return builder.icmp_signed(">=", entries, ir.Constant(entries.type, None))

    return MASK_TYPE(table, types.intp), generate


@step
def _link_bits(table: Array, at: int, count: int) -> int:
    """Return a bit for each of the next `count` entries, up to a word of them, that is not negative."""
    bits = 0
    if count >= _WORD:
        for lane in range(0, _WORD, LANES):
            bits |= lane_bits(_is_link(table, at + lane)) << lane
    else:
        for lane in range(count):
            bits |= int(table[at + lane] >= 0) << lane
    return bits


@step
def fetch_row(features: Array, at: int, s: Sizes) -> None:
    for channel in range(0, s.depth, LANES):
        prefetch(features, at + channel)


@step
def list_pairs(
    pairs: Pairs, features: Array, sources: Array, s: Sizes, tap: int, first: int, end: int
) -> tuple[int, bool]:
    """List one tap's links to the output rows `first` to `end`.

    Returns how many, and whether a source lies past the last input. The linked rows and the next tap's
    entries start to be fetched, since another core has often just written them.
    """
    count, has_strays = 0, False
    for start in range(first, end, _WORD):
        bits = _link_bits(sources, tap * s.out_rows + start, end - start)
        for lane in range(0, _WORD, LANES):
            prefetch(sources, (tap + 1) * s.out_rows + start + lane)
        while bits:
            row, bits = start + lowest_bit(bits), bits & (bits - 1)
            source = int(sources[np.uintp(tap * s.out_rows + row)])
            if source < s.in_rows:
                pairs.inputs[np.uintp(count)], pairs.outputs[np.uintp(count)] = (
                    source * s.depth,
                    row * s.width,
                )
                count += 1
                fetch_row(features, source * s.depth, s)
            else:
                has_strays = True
    return count, has_strays
