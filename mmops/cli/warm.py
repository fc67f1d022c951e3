"""Compile the CPU kernels ahead of their first call, and keep them in the cache."""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import signal
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

import torch

import mmops
from mmops._core import registry
from mmops._core.op import dtype_name
from mmops.cli import UsageError, _kernel_cache
from mmops.cli._numbers import worker_count
from mmops.cli._output import with_progress

_DTYPES = ("float32", "float64", "float16", "bfloat16")
_GREEDY_NMS = ("nms", "batched_nms", "nms_rotated", "nms_quadri")
_MOST_JOBS = 8  # Each process loads torch and LLVM.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ops", nargs="*", metavar="OP", help="names that `mmops info` lists (default: all)")
    parser.add_argument(
        "--dtype",
        action="append",
        type=str.lower,
        choices=_DTYPES,
        help="of the features; repeat it for several (default: float32)",
    )
    parser.add_argument(
        "--jobs", type=worker_count, help=f"processes (default: torch's threads, up to {_MOST_JOBS})"
    )


def run(options: argparse.Namespace) -> int:
    from mmops.testing import exercise

    try:
        ops = [registry.get_op(name).name for name in options.ops or mmops.list_ops()]
    except ValueError as error:
        raise UsageError(str(error)) from error
    if reason := _kernel_cache.why_no_cache() or _why_unwritable():
        raise UsageError(f"no kernel can be kept: {reason}")
    floats = [getattr(torch, name) for name in options.dtype or ["float32"]]
    tasks = [(op, dtype) for op in dict.fromkeys(ops) for dtype in exercise.dtypes_for(op, floats)]
    jobs, start = min(options.jobs or min(torch.get_num_threads(), _MOST_JOBS), len(tasks)), time.monotonic()
    with contextlib.ExitStack() as stack:
        finished: Iterator[None] = map(_warm, tasks)
        if jobs > 1:
            pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _start_worker)
            stack.callback(pool.shutdown, cancel_futures=True)
            finished = pool.map(_warm, tasks)
        try:
            for _ in with_progress(tasks, [f"{op} {dtype_name(dtype)}" for op, dtype in tasks]):
                next(finished)
        except BrokenProcessPool as error:
            raise OSError("a process was killed, perhaps for want of memory; try fewer --jobs") from error
    print(f"Done in {time.monotonic() - start:.0f} s. {_kernel_cache.describe()}")
    return 0


def _why_unwritable() -> str | None:
    from mmops.backends.cpu._runtime.cache import folders

    for folder in folders():
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            return None
    return f"can't write to {' or '.join(map(str, folders()))}; set NUMBA_CACHE_DIR"


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # On Ctrl-C it ends at once, and with no traceback.
    torch.set_num_threads(1)


def _warm(task: tuple[str, torch.dtype]) -> None:
    from mmops.backends.cpu._boxes.greedy import compile_strips
    from mmops.testing.exercise import exercise

    exercise(*task, backend="cpu")
    if task[0] in _GREEDY_NMS:
        compile_strips()
