"""SIMD for Numba kernels: vectors of 16 floats, so that sums stay in registers.

A `Vector` is an LLVM vector, which LLVM maps to whatever the processor has. It takes `+ - * /` and
comparisons, with a vector or a scalar on either side. A comparison gives a `Mask`, which takes `&` and `|`.

Arrays are flat, and `at` is an index into one. An array of int16 holds bfloat16 and one of uint16 holds
float16 (see `memory.flat`): both load as float32.
"""

from mmops.backends.cpu._simd.access import load, load_first, prefetch, store, store_first
from mmops.backends.cpu._simd.codegen import LANES
from mmops.backends.cpu._simd.exponentials import exp_negative, log1p_unit
from mmops.backends.cpu._simd.lanes import (
    any_lane,
    append_lanes,
    deinterleave,
    first_lane,
    interleave,
    lane_bits,
    lane_max,
    lane_min,
    lane_sum,
    lowest_bit,
    row_sums,
)
from mmops.backends.cpu._simd.vectors import (
    Mask,
    Real,
    Vector,
    floor,
    fma,
    is_nan,
    maximum,
    minimum,
    splat,
    sqrt,
    where,
    whole_vectors,
)

__all__ = [
    "LANES", "Mask", "Real", "Vector", "any_lane", "append_lanes", "deinterleave", "exp_negative",
    "first_lane", "floor", "fma", "interleave", "is_nan", "lane_bits", "lane_max", "lane_min", "lane_sum",
    "load", "load_first", "log1p_unit", "lowest_bit", "maximum", "minimum", "prefetch", "row_sums", "splat",
    "sqrt", "store", "store_first", "where", "whole_vectors",
]  # fmt: skip
