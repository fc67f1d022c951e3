"""Running a kernel on torch's own threads.

The threads are started from compiled code and never see the interpreter. Handing the GIL round would take
tens of microseconds, and an exception from a signal handler would be lost in the callback.
"""

from __future__ import annotations

import functools
import os
from typing import Any

import numpy as np
import torch
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from mmops.backends.cpu._runtime import jit, pool

# Below so many multiply-adds, waking another thread costs more than it saves.
_WORK_PER_THREAD = 400_000

_INT32, _INT64, _POINTER = ir.IntType(32), ir.IntType(64), ir.IntType(8).as_pointer()
_BODY = ir.FunctionType(ir.VoidType(), [_INT64, _INT64, _POINTER])
_PARALLEL_FOR = ir.FunctionType(_INT32, [_INT64, _INT64, _INT64, _BODY.as_pointer(), _POINTER])
# Its address differs from one process to the next, so cached kernels know it by name.
_PARALLEL_FOR_SYMBOL = "mmops_parallel_for"

# After a fork the parent's OpenMP threads are gone, and waiting for them would hang.
_has_threads = pool.POOL is not None and not pool.was_forked_from_torch()


def _after_fork() -> None:
    global _has_threads
    _has_threads = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
binding.add_symbol(_PARALLEL_FOR_SYMBOL, pool.POOL.parallel_for if pool.POOL else -1)


def thread_count(work: float) -> int:
    """Return how many threads to spend on about `work` multiply-adds."""
    if work < 2 * _WORK_PER_THREAD or not _has_threads:
        return 1
    return min(torch.get_num_threads(), int(work // _WORK_PER_THREAD))


def run_tasks(kernel: Any, threads: int, *args: Any, order: Any = None) -> None:
    """Call `kernel(queue, *args)` on each of `threads` threads. They share out tasks with `take(queue)`.

    `order`, a permutation of the tasks' numbers, says in which order they are taken.
    """
    # A count of the tasks taken and one of the threads begun, then the order.
    queue = np.zeros(2, np.int64) if order is None else np.concatenate([[0, 0], order], dtype=np.int64)
    _launcher(kernel, False)(threads if _has_threads else 1, threads, (queue, *args))


def run_parts(kernel: Any, threads: int, count: int, *args: Any) -> None:
    """Split `range(count)` evenly over the threads, and call `kernel(begin, end, *args)` on each.

    A thread gets the same part on every call, and so finds it in its own cache.
    """
    _launcher(kernel, True)(threads if _has_threads else 1, count, args)


@intrinsic
def take(typing_context: Any, queue: Any) -> Any:
    """Return the next task's number, each to one thread. After the last task come the numbers past it."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        fields = context.make_array(queue)(context, builder, args[0])
        turn = builder.atomic_rmw("add", fields.data, _INT64(1), "monotonic")
        number = cgutils.alloca_once_value(builder, turn)
        at = builder.add(turn, _INT64(2))
        with builder.if_then(builder.icmp_signed("<", at, fields.nitems)):
            builder.store(builder.load(builder.gep(fields.data, [at])), number)
        return builder.load(number)

    return types.int64(queue), generate


@intrinsic
def thread_number(typing_context: Any, queue: Any) -> Any:
    """Return a number below `threads` that no other thread gets. A kernel may call it once."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        counts = context.make_array(queue)(context, builder, args[0]).data
        return builder.atomic_rmw("add", builder.gep(counts, [_INT64(1)]), _INT64(1), "monotonic")

    return types.int64(queue), generate


@functools.cache
def _launcher(kernel: Any, takes_range: bool) -> Any:
    """Return the kernel that starts this one on threads."""

    @intrinsic
    def fan_out(typing_context: Any, threads: Any, count: Any, args: Any) -> Any:
        compiled = jit.compile_for_threads(kernel, (*[types.int64] * 2 * takes_range, *args))

        def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
            context.add_linking_libs([compiled.library])
            body, job, status_type = _emit_body(context, builder, compiled, args, values[2])
            _emit_start(context, builder, body, job, values[0], values[1])
            failure = status_type(*cgutils.unpack_tuple(builder, builder.load(job))[2:])
            with builder.if_then(failure.is_error, likely=False):
                context.call_conv.return_status_propagate(builder, failure)

        return types.none(types.int64, types.int64, args), generate

    def launch(threads: int, count: int, args: tuple[Any, ...]) -> None:
        fan_out(threads, count, args)

    launch.__qualname__, launch.__module__ = kernel.py_func.__qualname__, kernel.py_func.__module__
    return jit.kernel(launch)


def _emit_start(context: Any, builder: Any, body: Any, job: Any, threads: Any, count: Any) -> None:
    shared = builder.bitcast(job, _POINTER)
    with builder.if_else(builder.icmp_signed(">", threads, _INT64(1))) as (several, one):
        with several:
            grain = builder.add(builder.sdiv(builder.sub(count, _INT64(1)), threads), _INT64(1))
            start = cgutils.get_or_insert_function(builder.module, _PARALLEL_FOR, _PARALLEL_FOR_SYMBOL)
            status = builder.call(start, [_INT64(0), count, grain, body, shared])
            with builder.if_then(builder.icmp_signed("!=", status, _INT32(0)), likely=False):
                context.call_conv.return_user_exc(builder, RuntimeError, ("torch could not start threads",))
        with one:
            builder.call(body, [_INT64(0), count, shared])


def _emit_body(context: Any, caller: Any, compiled: Any, arg_types: Any, args: Any) -> tuple[Any, Any, Any]:
    """Return the C function that each thread runs, the job in `caller` that it takes, and a status's class.

    The job holds the arguments, a count of failures, and the fields of the first one's status.
    """
    body = ir.Function(caller.module, _BODY, caller.module.get_unique_name("on_each_thread"))
    body.linkage = "internal"
    body.attributes.add("noinline")  # One copy of the kernel serves for one thread and for several.
    builder = ir.IRBuilder(body.append_basic_block())
    shared = builder.load(builder.bitcast(body.args[2], args.type.as_pointer()))
    arguments = cgutils.unpack_tuple(builder, _uncounted(context, builder, arg_types, shared), len(arg_types))
    bounds = body.args[: len(compiled.signature.args) - len(arguments)]
    status, _ = context.call_internal_no_propagate(
        builder, compiled.fndesc, compiled.signature, [*bounds, *arguments]
    )
    blank = [args, _INT32(0), *(field.type(None) for field in status)]
    job = cgutils.alloca_once_value(caller, cgutils.make_anonymous_struct(caller, blank))
    with builder.if_then(status.is_error, likely=False):
        own = builder.bitcast(body.args[2], job.type)
        earlier = builder.atomic_rmw("add", cgutils.gep_inbounds(builder, own, 0, 1), _INT32(1), "monotonic")
        with builder.if_then(builder.icmp_signed("==", earlier, _INT32(0))):
            for at, field in enumerate(status, 2):
                builder.store(field, cgutils.gep_inbounds(builder, own, 0, at))
    builder.ret_void()
    return body, job, type(status)


def _uncounted(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    """Strip arrays of their reference counts, which threads would fight over. The launcher holds them."""
    if isinstance(kind, types.Array):
        array = context.make_array(kind)(context, builder, value)
        array.meminfo = array.meminfo.type(None)
        return array._getvalue()
    if isinstance(kind, types.BaseTuple):
        members = zip(kind, cgutils.unpack_tuple(builder, value, len(kind)), strict=True)
        return context.make_tuple(builder, kind, [_uncounted(context, builder, *each) for each in members])
    return value
