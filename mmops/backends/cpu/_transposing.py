"""Transposing 16 vectors in registers. A place is where a matrix starts, and the distance between rows."""

from __future__ import annotations

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from mmops.backends.cpu._simd import LANES, emit_load, emit_store, first_lanes, pick

_PAIR = types.UniTuple(types.intp, 2)


@intrinsic
def transpose_square(typing_context: Any, target: Any, to: Any, source: Any, of: Any) -> Any:
    """Copy 16 rows of 16, transposed, from the place `of` to the place `to`."""
    return types.none(target, _PAIR, source, _PAIR), _emit_copy


@intrinsic
def transpose_tile(typing_context: Any, target: Any, to: Any, source: Any, of: Any, size: Any) -> Any:
    """The same for a `size` of at most 16 rows and 16 columns. It takes longer to compile."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        rows, columns = cgutils.unpack_tuple(builder, args[4])
        is_whole = builder.and_(
            *[builder.icmp_signed("==", each, each.type(LANES)) for each in (rows, columns)]
        )
        with builder.if_else(is_whole) as (inner, edge):
            with inner:
                _emit_copy(context, builder, signature, args)
            with edge:
                masks = _emit_masks(builder, rows, columns), _emit_masks(builder, columns, rows)
                _emit_copy(context, builder, signature, args, *masks)

    return types.none(target, _PAIR, source, _PAIR, _PAIR), generate


def _emit_masks(builder: Any, lines: Any, length: Any) -> list[Any]:
    mask = first_lanes(builder, length)
    is_present = [builder.icmp_signed(">", lines, lines.type(line)) for line in range(LANES)]
    return [builder.select(each, mask, mask.type(None)) for each in is_present]


def _emit_copy(
    context: Any,
    builder: Any,
    signature: Any,
    args: Any,
    loads: Any = (None,) * LANES,
    stores: Any = (None,) * LANES,
) -> None:
    def starts(place: Any) -> list[Any]:
        at, stride = cgutils.unpack_tuple(builder, place)
        return [builder.add(at, builder.mul(stride, at.type(row))) for row in range(LANES)]

    target, _, source, *_ = signature.args
    rows = [
        emit_load(context, builder, source, args[2], *each)
        for each in zip(starts(args[3]), loads, strict=True)
    ]
    for bit in (1, 2, 4, 8):  # Each round swaps one bit of the row with that bit of the lane.
        low = [LANES + lane - bit if lane & bit else lane for lane in range(LANES)]
        high = [LANES + lane if lane & bit else lane + bit for lane in range(LANES)]
        rows = [pick(builder, high if n & bit else low, rows[n & ~bit], rows[n | bit]) for n in range(LANES)]
    for each in zip(starts(args[1]), rows, stores, strict=True):
        emit_store(context, builder, target, args[0], *each)
