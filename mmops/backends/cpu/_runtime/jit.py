"""Declaring kernels, and the steps that they call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numba

from mmops._signals import deferred_signals
from mmops.backends.cpu._runtime.numba_private import WHY_PLAIN_JIT

if not WHY_PLAIN_JIT:
    from mmops.backends.cpu._runtime import cache, compiler

Step: TypeAlias = Callable[..., Any]

_plain_jit = numba.jit(nopython=True, error_model="numpy", nogil=True)


def kernel(function: Any) -> Any:
    """Compile, on first use, a function that Python calls. It releases the GIL and is cached on disk.

    The globals that it reads are compiled into it, and so must never change.
    """
    if WHY_PLAIN_JIT:
        return _plain_jit(function)
    compiled = numba.jit(**compiler.OPTIONS, nogil=True, pipeline_class=compiler.KernelCompiler)(function)
    compiled._cache = cache.KernelCache(function)
    # Ctrl-C would leave Numba half loaded for good, or be dropped by one of LLVM's callbacks.
    compiled._compile_for_args = deferred_signals()(compiled._compile_for_args)
    return compiled


def step(function: Any) -> Any:
    """Compile a function that only kernels call, into them. Its arguments are passed by position.

    It can't allocate, and in return its arrays need no reference counts, which threads would fight over.
    The function itself stays at `.python`.
    """
    declared = _plain_jit(function) if WHY_PLAIN_JIT else compiler.inline_step(function)
    declared.python = function
    return declared


def compile_for_threads(kernel: Any, args: tuple[numba.types.Type, ...]) -> Any:
    """Compile a kernel for another, which starts it on threads, to take in."""
    if WHY_PLAIN_JIT:
        kernel.compile(args)
        return kernel.overloads[args]
    return compiler.compile_inline(kernel.py_func, args, allocates=True)
