"""Starting torch's threads from inside a kernel.

`threads.run` enters Python on each thread, and handing the GIL round takes tens of microseconds. For work
that lasts a hundred, a kernel calls `fan_out` instead, whose threads never see the interpreter.
"""

from __future__ import annotations

import ctypes
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from mmops.backends.cpu._runtime import threads as _threads
from mmops.backends.cpu._runtime.jit import compile_step

# Differs from one process to the next, so a cached kernel must get it as an argument.
PARALLEL_FOR = ctypes.cast(_threads._parallel_for, ctypes.c_void_p).value

_INT32, _INT64, _POINTER = ir.IntType(32), ir.IntType(64), ir.IntType(8).as_pointer()
_BODY = ir.FunctionType(ir.VoidType(), [_INT64, _INT64, _POINTER])
_PARALLEL_FOR = ir.FunctionType(_INT32, [_INT64, _INT64, _INT64, _BODY.as_pointer(), _POINTER])


@intrinsic
def fan_out(typing_context: Any, parallel_for: Any, threads: Any, count: Any, work: Any, args: Any) -> Any:
    """Split `range(count)` evenly over the threads, and call the step `work(begin, end, *args)` on each.

    A thread gets the same part on every call, and so finds it in its own cache.
    """
    compiled = compile_step(work.typing_key.python, (types.int64, types.int64, *args))

    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        address, parts, total, _, arguments = values
        context.add_linking_libs([compiled.library])
        job = cgutils.alloca_once_value(
            builder, cgutils.make_anonymous_struct(builder, [_INT32(0), arguments])
        )
        failed, shared = cgutils.gep_inbounds(builder, job, 0, 0), builder.bitcast(job, _POINTER)
        body = _emit_body(context, builder.module, compiled, job.type)
        with builder.if_else(builder.icmp_signed(">", parts, _INT64(1))) as (several, one):
            with several:
                grain = builder.add(builder.sdiv(builder.sub(total, _INT64(1)), parts), _INT64(1))
                start = builder.inttoptr(address, _PARALLEL_FOR.as_pointer())
                status = builder.call(start, [_INT64(0), total, grain, body, shared])
                builder.atomic_rmw("or", failed, status, "monotonic")
            with one:
                builder.call(body, [_INT64(0), total, shared])
        with builder.if_then(cgutils.is_not_null(builder, builder.load(failed))):
            context.call_conv.return_user_exc(builder, RuntimeError, ("a thread of the kernel failed",))

    return types.none(types.int64, types.int64, types.int64, work, args), generate


def _emit_body(context: Any, module: Any, compiled: Any, job_type: Any) -> Any:
    """Emit the C function that each thread runs. Its job is a flag for failure, and the arguments."""
    body = ir.Function(module, _BODY, module.get_unique_name("fan_out_body"))
    body.linkage = "internal"
    builder = ir.IRBuilder(body.append_basic_block())
    job = builder.bitcast(body.args[2], job_type)
    args = cgutils.unpack_tuple(builder, builder.load(cgutils.gep_inbounds(builder, job, 0, 1)))
    status, _ = context.call_internal_no_propagate(
        builder, compiled.fndesc, compiled.signature, [*body.args[:2], *args]
    )
    with builder.if_then(status.is_error):
        builder.atomic_rmw("or", cgutils.gep_inbounds(builder, job, 0, 0), _INT32(1), "monotonic")
    builder.ret_void()
    return body
