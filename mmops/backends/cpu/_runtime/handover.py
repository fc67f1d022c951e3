"""Letting a task wait for what an earlier task of the same launch finds.

Tasks are taken in order, so the earlier one has begun, and the wait ends however few threads there are. A
task must therefore allocate, and do whatever else can raise, before it is taken.
"""

from __future__ import annotations

import ctypes
import sys
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from mmops.backends.cpu._runtime.jit import step
from mmops.backends.cpu._runtime.memory import Array

# The thread that is waited for may need this one's core.
_YIELD_SYMBOL = "mmops_yield"
if sys.platform == "win32":
    _yield = ctypes.windll.kernel32.SwitchToThread
else:
    _yield = ctypes.CDLL(None).sched_yield
binding.add_symbol(_YIELD_SYMBOL, ctypes.cast(_yield, ctypes.c_void_p).value)


@intrinsic
def announce(typing_context: Any, notices: Any, at: Any, notice: Any) -> Any:
    """Set `notices[at]`, an int64 that was 0. Whoever waits for it then sees all that this thread wrote."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data = context.make_array(notices)(context, builder, args[0]).data
        builder.store_atomic(args[2], builder.gep(data, [args[1]]), "release", 8)

    return types.none(notices, types.intp, types.int64), generate


@step
def wait_for(notices: Array, at: int) -> int:
    """Return `notices[at]`, once it has been announced."""
    while not _read(notices, at):
        _give_way()
    return notices[at]


@intrinsic
def _read(typing_context: Any, notices: Any, at: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(notices)(context, builder, args[0]).data
        return builder.load_atomic(builder.gep(data, [args[1]]), "acquire", 8)

    return types.int64(notices, types.intp), generate


@intrinsic
def _give_way(typing_context: Any) -> Any:
    def generate(context: Any, builder: Any, *_: Any) -> None:
        kind = ir.FunctionType(ir.IntType(32), [])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, _YIELD_SYMBOL), [])

    return types.none(), generate
