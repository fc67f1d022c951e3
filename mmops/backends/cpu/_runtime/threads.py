"""Running a kernel on torch's own threads.

Numba's `parallel=True` would need a second compilation of each kernel for forked children, and a pool
that competes with torch's. `torch_parallel_for`, of torch's stable C interface, needs neither.
"""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

# Below so many multiply-adds, waking another thread costs more than it saves.
_WORK_PER_THREAD = 400_000

_Body = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.py_object)
_parallel_for = ctypes.CDLL(
    "torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__
).torch_parallel_for
_parallel_for.argtypes = (ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, _Body, ctypes.py_object)

_forked = False


def _after_fork() -> None:
    global _forked
    _forked = True  # The parent's OpenMP threads do not exist here, and waiting for them would hang.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def thread_count(work: float) -> int:
    """Return how many threads to spend on about `work` multiply-adds."""
    if _forked or work < 2 * _WORK_PER_THREAD:
        return 1
    return min(torch.get_num_threads(), int(work // _WORK_PER_THREAD))


def run_tasks(kernel: Callable[..., None], threads: int, *args: Any, order: Any = None) -> None:
    """Call `kernel(queue, *args)` on each of `threads` threads. They share out tasks with `take(queue)`.

    `order`, a permutation of the tasks' numbers, says in which order they are taken.
    """
    queue = np.zeros(1, np.int64) if order is None else np.concatenate([[0], order], dtype=np.int64)
    if threads <= 1:
        kernel(queue, *args)
        return
    errors: list[BaseException] = []
    status = _parallel_for(0, threads, 1, _work, (kernel, (queue, *args), errors))
    if errors:
        raise errors[0]
    if status:
        raise RuntimeError(f"torch_parallel_for failed with status {status}")


@_Body
def _work(begin: int, end: int, job: Any) -> None:
    kernel, args, errors = job
    try:
        kernel(*args)
    except BaseException as error:
        errors.append(error)


@intrinsic
def take(typing_context: Any, queue: Any) -> Any:
    """Return the next task's number, each to one thread. After the last task come the numbers past it."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        fields, one = (
            context.make_array(queue)(context, builder, args[0]),
            context.get_constant(types.int64, 1),
        )
        turn = builder.atomic_rmw("add", fields.data, one, "monotonic")
        number = cgutils.alloca_once_value(builder, turn)
        with builder.if_then(builder.icmp_signed("<", builder.add(turn, one), fields.nitems)):
            builder.store(builder.load(builder.gep(fields.data, [builder.add(turn, one)])), number)
        return builder.load(number)

    return types.int64(queue), generate
