"""`min`, `max` and `int` for kernels. Numba's own compile a function for each mix of types."""

from __future__ import annotations

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


def _extreme(beats: str) -> Any:
    """As in Python, the first value stays unless another beats it, which a NaN never does."""

    def extreme(typing_context: Any, *args: Any) -> Any:
        number = typing_context.unify_types(*map(types.unliteral, args))

        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            best, *others = cgutils.unpack_tuple(builder, values[0])
            if isinstance(number, types.Float):
                compare = builder.fcmp_ordered
            else:
                compare = builder.icmp_signed if number.signed else builder.icmp_unsigned
            for other in others:
                best = builder.select(compare(beats, other, best), other, best)
            return best

        return number(types.StarArgTuple([number] * len(args))), generate

    return intrinsic(extreme)


@intrinsic
def _int(typing_context: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return context.cast(builder, args[0], value, types.intp)

    return types.intp(value), generate


BUILTINS = {"min": _extreme("<"), "max": _extreme(">"), "int": _int}
