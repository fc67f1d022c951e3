"""Dot products of several rows with several others, a pixel to each lane.

Each load serves several sums only if nine or more stay in registers. Without AVX-512 so many vectors do not
fit, so this works in single registers.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from mmops.backends.cpu._runtime.memory import Array
from mmops.backends.cpu._runtime.processor import HAS_WIDE_REGISTERS
from mmops.backends.cpu._simd.codegen import (
    Builder,
    Context,
    Lowering,
    Signature,
    Type,
    Typer,
    Value,
    Values,
)

_REGISTER_BITS = 512 if HAS_WIDE_REGISTERS else 256


class Factors(NamedTuple):
    """Term `k` of factor `n` is the row at `data[starts[n] + k * stride]`."""

    data: Array
    starts: tuple[int, ...]
    stride: int


class Sums(NamedTuple):
    """The sum for the factors `m` and `n` is the row at `data[by_left[m] + by_right[n]]`."""

    data: Array
    by_left: tuple[int, ...]
    by_right: tuple[int, ...]


@intrinsic
def add_lane_products(
    typer: Typer, sums: Type, left: Type, right: Type, terms: Type, width: Type
) -> Lowering:
    """Add the products of each left and each right factor to their sum. A repeated sum is added to once.

    Rows are `width` floats, a whole number of vectors.
    """
    lanes = _REGISTER_BITS // sums[0].dtype.bitwidth

    def generate(context: Context, builder: Builder, _: Signature, args: Values) -> None:
        (out, by_left, by_right), lefts, rights = (cgutils.unpack_tuple(builder, each) for each in args[:3])
        register = ir.VectorType(context.get_data_type(sums[0].dtype), lanes)
        name = f"llvm.fmuladd.v{lanes}{register.element.intrinsic_name}"
        fma = cgutils.get_or_insert_function(builder.module, ir.FunctionType(register, [register] * 3), name)

        def address(array: Value, at: Value) -> Value:
            fields = context.make_array(sums[0])(context, builder, array)
            for lane in (0, lanes - 1) if numba.config.BOUNDSCHECK else ():
                cgutils.do_boundscheck(context, builder, builder.add(at, at.type(lane)), fields.nitems)
            return builder.bitcast(builder.gep(fields.data, [at]), register.as_pointer())

        def load_terms(at: Value, array: Value, starts: Value, _: Value) -> Values:
            places = [builder.add(start, at) for start in cgutils.unpack_tuple(builder, starts)]
            return [builder.load(address(array, place), align=1) for place in places]

        rows = itertools.product(*(cgutils.unpack_tuple(builder, each) for each in (by_left, by_right)))
        starts, number = [builder.add(*each) for each in rows], args[4].type
        with cgutils.for_range_slice(builder, number(0), args[4], number(lanes)) as (x, _):
            targets = [address(out, builder.add(start, x)) for start in starts]
            totals = [cgutils.alloca_once_value(builder, builder.load(each, align=1)) for each in targets]
            # Counted in strides, the loop is not unrolled, which would spill its addresses.
            on_right, stop = cgutils.alloca_once_value(builder, x), builder.mul(args[3], lefts[2])
            with cgutils.for_range_slice(builder, x, builder.add(x, stop), lefts[2]) as (on_left, _):
                at = builder.load(on_right)
                builder.store(builder.add(at, rights[2]), on_right)
                pairs = itertools.product(load_terms(on_left, *lefts), load_terms(at, *rights))
                for total, pair in zip(totals, pairs, strict=True):
                    builder.store(builder.call(fma, [*pair, builder.load(total)]), total)
            for target, total in zip(targets, totals, strict=True):
                builder.store(builder.load(total), target, align=1)

    return types.none(sums, left, right, types.intp, types.intp), generate
