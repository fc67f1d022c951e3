"""Torch's threads, as a C function that compiled code can call.

    int parallel_for(int64 begin, int64 end, int64 grain, void body(int64 begin, int64 end, void *), void *)

From torch 2.10 on that is `torch_parallel_for`, of the stable C interface. For older torch it is built here,
on the OpenMP runtime that torch has loaded, and so on the same threads. Numba's `parallel=True` would need a
second compilation of each kernel for forked children, and a pool that competes with torch's.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
from pathlib import Path
from typing import NamedTuple

from llvmlite import binding

from mmops.backends.cpu._runtime.libraries import torch_library

_OVER_OPENMP = """
%body = type void (i64, i64, i8*)
%loop = type {i64, i64, i64, %body*, i8*}
declare i32 @mmops_omp_get_thread_num()
declare i32 @mmops_omp_get_num_threads()

define internal void @member(%loop* %shared) {
  %loop = load %loop, %loop* %shared
  %begin = extractvalue %loop %loop, 0
  %end = extractvalue %loop %loop, 1
  %grain = extractvalue %loop %loop, 2
  %body = extractvalue %loop %loop, 3
  %job = extractvalue %loop %loop, 4
  %number32 = call i32 @mmops_omp_get_thread_num()
  %team32 = call i32 @mmops_omp_get_num_threads()
  %number = zext i32 %number32 to i64
  %team = zext i32 %team32 to i64
  %count = sub i64 %end, %begin
  %before_last = sub i64 %count, 1
  %rounded_down = sdiv i64 %before_last, %team
  %even = add i64 %rounded_down, 1
  %is_fine = icmp slt i64 %even, %grain
  %share = select i1 %is_fine, i64 %grain, i64 %even
  %skipped = mul i64 %number, %share
  %first = add i64 %begin, %skipped
  %next = add i64 %first, %share
  %is_last = icmp sgt i64 %next, %end
  %stop = select i1 %is_last, i64 %end, i64 %next
  %has_work = icmp slt i64 %first, %end
  br i1 %has_work, label %work, label %done
work:
  call void %body(i64 %first, i64 %stop, i8* %job)
  br label %done
done:
  ret void
}

define i32 @parallel_for(i64 %begin, i64 %end, i64 %grain, %body* %body, i8* %job) {
  %1 = insertvalue %loop undef, i64 %begin, 0
  %2 = insertvalue %loop %1, i64 %end, 1
  %3 = insertvalue %loop %2, i64 %grain, 2
  %4 = insertvalue %loop %3, %body* %body, 3
  %5 = insertvalue %loop %4, i8* %job, 4
  %shared = alloca %loop
  store %loop %5, %loop* %shared
  call void @start_team(%loop* %shared)
  ret i32 0
}
"""

# How each runtime runs `member` on a whole team, as torch's own loops do: a smaller one would lose threads.
_START_TEAM = {
    "GOMP_parallel": """
declare void @mmops_GOMP_parallel(void (%loop*)*, %loop*, i32, i32)
define internal void @start_team(%loop* %shared) {
  call void @mmops_GOMP_parallel(void (%loop*)* @member, %loop* %shared, i32 0, i32 0)
  ret void
}
""",
    "__kmpc_fork_call": """
%source = type {i32, i32, i32, i32, i8*}
%task = type void (i32*, i32*, %loop*)
declare void @mmops___kmpc_fork_call(%source*, i32, %task*, ...)
define internal void @task(i32* %thread, i32* %number, %loop* %shared) {
  call void @member(%loop* %shared)
  ret void
}
define internal void @start_team(%loop* %shared) {
  %source = alloca %source
  store %source {i32 0, i32 2, i32 0, i32 0, i8* null}, %source* %source
  call void (%source*, i32, %task*, ...)
    @mmops___kmpc_fork_call(%source* %source, i32 1, %task* @task, %loop* %shared)
  ret void
}
""",
}


class Pool(NamedTuple):
    """`entry` names the function of torch's or OpenMP's that starts the threads."""

    entry: str
    parallel_for: int
    engine: binding.ExecutionEngine | None = None  # It owns the code at that address.


def find_pool(*libraries: object) -> Pool | None:
    for library in libraries:
        if address := _address(library, "torch_parallel_for"):
            return Pool("torch_parallel_for", address)
        for entry in _START_TEAM:
            names = entry, "omp_get_thread_num", "omp_get_num_threads"
            if all(_address(library, name) for name in names):
                for name in names:
                    binding.add_symbol(f"mmops_{name}", _address(library, name))
                return _over_openmp(entry)
    return None


def _address(library: object, name: str) -> int | None:
    return ctypes.cast(getattr(library, name, None), ctypes.c_void_p).value  # type: ignore[arg-type]


def _over_openmp(entry: str) -> Pool:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    module = binding.parse_assembly(_OVER_OPENMP + _START_TEAM[entry])
    module.triple = binding.get_process_triple()
    machine = binding.Target.from_triple(module.triple).create_target_machine(opt=0, jit=True)
    engine = binding.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return Pool(entry, engine.get_function_address("parallel_for"), engine)


def was_forked_from_torch() -> bool:
    """Tell whether this process may have inherited torch by a fork, before any hook of ours could see it."""
    forked_without_exec, parent = 0x40, Path(f"/proc/{os.getppid()}")
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    except OSError:  # Not Linux. The OpenMP runtimes of other systems start afresh in a child.
        return False
    if not flags & forked_without_exec:
        return False
    with contextlib.suppress(OSError):  # A server may fork its workers first, and each import torch.
        if (parent / "exe").samefile("/proc/self/exe"):
            return b"libtorch" in (parent / "maps").read_bytes()
    return True


POOL = find_pool(torch_library("torch_cpu"), torch_library("libiomp5md") if sys.platform == "win32" else None)
