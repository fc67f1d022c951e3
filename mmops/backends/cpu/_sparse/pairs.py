"""Turning one tap of a rulebook's table, most of which is often -1, into a list of pairs."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from mmops.backends.cpu._runtime.jit import step
from mmops.backends.cpu._runtime.memory import Array
from mmops.backends.cpu._simd import LANES, append_lanes, prefetch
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
def list_pairs(
    pairs: Pairs, features: Array, sources: Array, s: Sizes, tap: int, first: int, end: int
) -> tuple[int, bool]:
    """List one tap's links to the output rows `first` to `end`.

    Returns how many, and whether a source lies past the last input. The linked rows and the next tap's
    entries start to be fetched, since another core has often just written them. `pairs` needs room for
    `LANES` more.
    """
    entries, rows, linked = sources[tap * s.out_rows :], pairs.outputs, 0
    whole_end = end - (end - first) % LANES
    for start in range(first, whole_end, LANES):
        linked = append_lanes(rows, linked, _is_link(entries, start), start)
        prefetch(entries, s.out_rows + start)
    for row in range(whole_end, end):
        rows[np.uintp(linked)] = row
        linked += entries[np.uintp(row)] >= 0
    link = highest = 0
    while link < linked:
        row = rows[np.uintp(link)]
        source = int(entries[np.uintp(row)])
        pairs.inputs[np.uintp(link)], pairs.outputs[np.uintp(link)] = source * s.depth, row * s.width
        prefetch(features, source * s.depth)
        prefetch(features, source * s.depth + s.depth - 1)
        link, highest = link + 1, max(highest, source)
    count = linked
    if highest >= s.in_rows:  # Rare, and so kept out of the loop above.
        count = 0
        for link in range(linked):
            pairs.inputs[count], pairs.outputs[count] = pairs.inputs[link], pairs.outputs[link]
            count += pairs.inputs[link] < len(features)
    return count, count < linked
