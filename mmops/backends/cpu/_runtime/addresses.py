"""Viewing the memory at a tensor's `data_ptr()` inside a kernel, which is quicker than through NumPy.

Nothing is checked, and the caller keeps the tensor alive.
"""

from __future__ import annotations

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from mmops.backends.cpu._runtime.scratch import emit_array


def _view(dtype: Any, *parameters: Any) -> Any:
    array_type = types.Array(dtype, 1, "C")

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        *_, address, count = args
        return emit_array(context, builder, array_type, builder.inttoptr(address, cgutils.voidptr_t), count)

    return array_type(*parameters, types.intp, types.intp), generate


@intrinsic
def array_at(typing_context: Any, like: Any, address: Any, count: Any) -> Any:
    """View `count` elements of the array `like`'s own type."""
    return _view(like.dtype, like)


@intrinsic
def bytes_at(typing_context: Any, address: Any, count: Any) -> Any:
    return _view(types.uint8)
