"""Allocating, loading, shuffling and storing runs of bytes, for the image kernels."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from mmops.backends.cpu import _memory

BYTE, INT32 = ir.IntType(8), ir.IntType(32)
_LARGEST_REUSED = 32 << 20  # glibc hands a freed block of up to this size out again.


def empty(like: Tensor, shape: Sequence[int]) -> Tensor:
    """Allocate a result. Asking for huge pages is a system call, which pays only if the memory is fresh."""
    is_fresh = math.prod(shape) * like.element_size() >= _LARGEST_REUSED
    return _memory.empty(shape, like.dtype) if is_fresh else like.new_empty(shape)


@intrinsic
def array_at(typing_context: Any, pointer: Any, size: Any) -> Any:
    """View the `size` bytes at a tensor's `data_ptr()`, which is quicker than going through NumPy."""
    array_type = types.Array(types.uint8, 1, "C")

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array, data = (
            context.make_array(array_type)(context, builder),
            builder.inttoptr(args[0], BYTE.as_pointer()),
        )
        context.populate_array(
            array, data=data, shape=[args[1]], strides=[args[1].type(1)], itemsize=1, meminfo=None
        )
        return array._getvalue()

    return array_type(types.intp, types.intp), generate


def address(context: Any, builder: Any, array_type: Any, array: Any, at: Any, count: Any) -> Any:
    """Emit the address of `array[at : at + count]`."""
    array = context.make_array(array_type)(context, builder, array)
    if numba.config.BOUNDSCHECK:
        before = builder.icmp_signed("<", at, at.type(0))
        beyond = builder.icmp_signed(">", builder.add(at, count), array.nitems)
        with builder.if_then(builder.or_(before, beyond)):
            context.call_conv.return_user_exc(builder, IndexError, ("byte access is out of bounds",))
    return builder.gep(array.data, [at])


def load(context: Any, builder: Any, array_type: Any, array: Any, at: Any, count: int) -> Any:
    start = address(context, builder, array_type, array, at, at.type(count))
    return builder.load(builder.bitcast(start, ir.VectorType(BYTE, count).as_pointer()), align=1)


def store(context: Any, builder: Any, array_type: Any, array: Any, at: Any, value: Any) -> None:
    start = address(context, builder, array_type, array, at, at.type(value.type.count))
    builder.store(value, builder.bitcast(start, value.type.as_pointer()), align=1)


def shuffle(builder: Any, lanes: Iterable[int], first: Any, second: Any = None) -> Any:
    """Emit the vector of these lanes, counted through `first` and then `second`."""
    picked = list(lanes)
    mask = ir.Constant(ir.VectorType(INT32, len(picked)), picked)
    return builder.shuffle_vector(first, first if second is None else second, mask)
