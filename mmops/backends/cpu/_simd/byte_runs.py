"""Loading and storing runs of bytes, for the image kernels."""

from __future__ import annotations

from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

BYTE, INT32 = ir.IntType(8), ir.IntType(32)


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
