"""Loading and storing runs of bytes, for the image kernels."""

from __future__ import annotations

import numba
from llvmlite import ir

from mmops.backends.cpu._simd.codegen import Builder, Context, Type, Value

BYTE = ir.IntType(8)


class BytesEmitter:
    """Emits accesses to an array of bytes that an intrinsic was given."""

    def __init__(self, context: Context, builder: Builder, array_type: Type, array: Value) -> None:
        self._context, self._builder = context, builder
        self._array = context.make_array(array_type)(context, builder, array)

    def address(self, at: Value, count: Value) -> Value:
        """Emit the address of `array[at : at + count]`."""
        builder = self._builder
        if numba.config.BOUNDSCHECK:
            before = builder.icmp_signed("<", at, at.type(0))
            beyond = builder.icmp_signed(">", builder.add(at, count), self._array.nitems)
            with builder.if_then(builder.or_(before, beyond)):
                self._context.call_conv.return_user_exc(
                    builder, IndexError, ("byte access is out of bounds",)
                )
        return builder.gep(self._array.data, [at])

    def load(self, at: Value, count: int) -> Value:
        start = self._builder.bitcast(
            self.address(at, at.type(count)), ir.VectorType(BYTE, count).as_pointer()
        )
        return self._builder.load(start, align=1)

    def store(self, at: Value, value: Value) -> None:
        start = self._builder.bitcast(self.address(at, at.type(value.type.count)), value.type.as_pointer())
        self._builder.store(value, start, align=1)
