"""Working memory for kernels: aligned for vectors, and much quicker to compile than `np.empty`."""

from __future__ import annotations

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from mmops.backends.cpu._simd.codegen import vector_of


def emit_array(context: Any, builder: Any, array_type: Any, data: Any, count: Any, owner: Any = None) -> Any:
    """Emit a flat array of the `count` elements at the pointer `data`."""
    item = context.get_data_type(array_type.dtype)
    size, data = count.type(context.get_abi_sizeof(item)), builder.bitcast(data, item.as_pointer())
    array = context.make_array(array_type)(context, builder)
    context.populate_array(array, data=data, shape=[count], strides=[size], itemsize=size, meminfo=owner)
    return array._getvalue()


def _allocate(dtype: Any, *parameters: Any) -> Any:
    array_type = types.Array(dtype, 1, "C")

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        count, item = args[-1], context.get_data_type(dtype)
        size = count.type(context.get_abi_sizeof(item))
        memory = context.nrt.meminfo_alloc_aligned(builder, builder.mul(count, size), 64)
        data = context.nrt.meminfo_data(builder, memory)
        return emit_array(context, builder, array_type, data, count, memory)

    return array_type(*parameters, types.intp), generate


@intrinsic
def scratch(typing_context: Any, like: Any, count: Any) -> Any:
    """Allocate `count` floats of the type that the array `like` is summed in."""
    return _allocate(vector_of(like).dtype, like)


@intrinsic
def alike(typing_context: Any, like: Any, count: Any) -> Any:
    """Allocate `count` elements of the array `like`'s own type."""
    return _allocate(like.dtype, like)


@intrinsic
def doubles(typing_context: Any, count: Any) -> Any:
    """Allocate `count` float64."""
    return _allocate(types.float64)


@intrinsic
def indices(typing_context: Any, count: Any) -> Any:
    """Allocate `count` int64."""
    return _allocate(types.int64)


@intrinsic
def clear(typing_context: Any, array: Any) -> Any:
    """Fill a contiguous array with zeros."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        fields = context.make_array(array)(context, builder, args[0])
        cgutils.memset(builder, fields.data, builder.mul(fields.nitems, fields.itemsize), 0)

    return types.none(array), generate
