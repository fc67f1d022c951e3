"""A matrix within a flat array, as the steps on tiles take it."""

from __future__ import annotations

from typing import NamedTuple

from numba.core import cgutils

from mmops.backends.cpu._runtime.memory import Array
from mmops.backends.cpu._simd.codegen import Builder, Context, Type, Value, emit_load, emit_store


class Matrix(NamedTuple):
    """Element `row, column` is `data[start + row * row_stride + column]`."""

    data: Array
    start: int
    row_stride: int


class MatrixEmitter:
    """Emits loads and stores of vectors in a `Matrix` that an intrinsic was given."""

    def __init__(self, context: Context, builder: Builder, matrix_type: Type, matrix: Value) -> None:
        self._context, self._builder, self.array_type = context, builder, matrix_type[0]
        self.data, self._start, self._row_stride = cgutils.unpack_tuple(builder, matrix)

    def index(self, row: Value | int, column: Value | int = 0) -> Value:
        row, column = (self._start.type(each) if isinstance(each, int) else each for each in (row, column))
        builder = self._builder
        return builder.add(builder.add(self._start, builder.mul(self._row_stride, row)), column)

    def load(self, at: Value, mask: Value | None = None) -> Value:
        return emit_load(self._context, self._builder, self.array_type, self.data, at, mask)

    def store(self, at: Value, value: Value, mask: Value | None = None) -> None:
        emit_store(self._context, self._builder, self.array_type, self.data, at, value, mask)
