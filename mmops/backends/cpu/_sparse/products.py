"""Matrix products on rows that a rulebook links, read where they lie.

The sums of a block, six rows of `Sizes.panel` columns, stay in registers. Lists of pairs are padded to whole
blocks with their last pair, whose copies store what it stores.
"""

from __future__ import annotations

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from mmops.backends.cpu._runtime.jit import step
from mmops.backends.cpu._runtime.memory import Array
from mmops.backends.cpu._simd import LANES, prefetch
from mmops.backends.cpu._simd.codegen import Builder, Context, Lowering, Signature, Type, Typer, Value, Values
from mmops.backends.cpu._simd.matmul import Operands, emit_block, widest_block
from mmops.backends.cpu._sparse.pairs import Pairs, Sizes

BLOCK = 6
_AHEAD = 2 * BLOCK  # Pairs between the rows that are fetched and those that are multiplied.
# What a list of pairs needs beyond its own, for this module and for `list_pairs`.
SPARE_PAIRS = max(_AHEAD + BLOCK, LANES)


def panel_widths(bits: int) -> list[int]:
    """Return the numbers of columns that a block of such floats can have."""
    return [LANES << power for power in range(widest_block(bits).bit_length())]


@intrinsic
def _add_block(
    typer: Typer, c: Type, c_rows: Type, a: Type, a_rows: Type, b: Type, lefts: Type, walk: Type, panel: Type
) -> Lowering:
    """Add a product to `panel` columns of `c`. `c_rows` and `a_rows` say where the block's rows start.

    `lefts` is added to the places in `c` and in `b`. `walk` is a number of steps, which take the next column
    of `a` and the next `panel` floats of `b`; or `Pairs`, which say how far along `a`'s rows and where in `b`
    each step reads.
    """

    def generate(context: Context, builder: Builder, _: Signature, args: Values) -> None:
        c_data, c_starts, a_data, a_starts, b_data, shifts, path, columns = args
        c_left, b_left = cgutils.unpack_tuple(builder, shifts)
        c_places = [builder.add(each, c_left) for each in cgutils.unpack_tuple(builder, c_starts)]
        block = Operands(a, c_data, c_places, a_data, cgutils.unpack_tuple(builder, a_starts), b_data)
        steps, lists = path, []
        if not isinstance(walk, types.Integer):
            make = context.make_array(walk[0])
            lists = [make(context, builder, each) for each in cgutils.unpack_tuple(builder, path)]
            steps = lists[0].nitems
        for width in panel_widths(a.dtype.bitwidth):

            def places(k: Value, width: int = width) -> Values:
                listed = [builder.load(builder.gep(each.data, [k])) for each in lists]
                along, start = listed or (k, builder.mul(k, k.type(width)))
                return along, builder.add(b_left, start)

            with builder.if_then(builder.icmp_signed("==", columns, columns.type(width))):
                emit_block(context, builder, block, width // LANES, steps, places)

    return types.none(c, c_rows, a, a_rows, b, lefts, walk, types.intp), generate


@step
def _six(array: Array, at: int) -> tuple[int, ...]:
    first = array[np.uintp(at)], array[np.uintp(at + 1)], array[np.uintp(at + 2)]
    return (*first, array[np.uintp(at + 3)], array[np.uintp(at + 4)], array[np.uintp(at + 5)])


@step
def _fetch_rows(features: Array, starts: tuple[int, ...], depth: int) -> None:
    channel = 0
    while channel < depth:
        for start in starts:
            prefetch(features, start + channel)
        channel += LANES


@step
def add_products(output: Array, features: Array, panels: Array, pairs: Pairs, count: int, s: Sizes) -> None:
    """Add each pair's input row, times one tap's weight, to its output row.

    `panels` is that weight as `(width / panel, depth, panel)`.
    """
    for spare in range(count, count + BLOCK if count else 0):
        pairs.inputs[spare], pairs.outputs[spare] = pairs.inputs[count - 1], pairs.outputs[count - 1]
    for pair in range(0, count, BLOCK):
        inputs, outputs, column = _six(pairs.inputs, pair), _six(pairs.outputs, pair), 0
        if pair + _AHEAD < count:
            _fetch_rows(features, _six(pairs.inputs, pair + _AHEAD), s.depth)
        while column < s.width:
            _add_block(
                output, outputs, features, inputs, panels, (column, column * s.depth), s.depth, s.panel
            )
            column += s.panel


@step
def add_outer_products(
    grad_weight: Array, features: Array, grad_output: Array, pairs: Pairs, s: Sizes
) -> None:
    """Add to one tap's `(depth, width)` gradient the outer product of each pair's two rows.

    Blocks of six channels and then of four cover any power of two exactly. The last channel stands in for
    any more.
    """
    top, last = 0, s.depth - 1
    while top <= last:
        c = (
            top,
            min(top + 1, last),
            min(top + 2, last),
            min(top + 3, last),
            min(top + 4, last),
            min(top + 5, last),
        )
        rows = c[0] * s.width, c[1] * s.width, c[2] * s.width, c[3] * s.width, c[4] * s.width, c[5] * s.width
        is_short, column = s.depth - top <= 4 or BLOCK < s.depth - top <= 8, 0
        while column < s.width:
            if is_short:
                _add_block(
                    grad_weight, rows[:4], features, c[:4], grad_output, (column, column), pairs, s.panel
                )
            else:
                _add_block(grad_weight, rows, features, c, grad_output, (column, column), pairs, s.panel)
            column += s.panel
        top += 4 if is_short else BLOCK
