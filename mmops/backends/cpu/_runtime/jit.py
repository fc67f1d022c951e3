"""Compiling kernels, and the steps that they call."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numba
from numba import types
from numba.core import cgutils, compiler
from numba.core.codegen import JITCodeLibrary
from numba.core.imputils import impl_ret_borrowed
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from mmops.backends.cpu._runtime.builtins import BUILTINS
from mmops.backends.cpu._runtime.cache import KernelCache

# No fastmath: it would let NaN slip through the range checks, and round unlike the reference.
_OPTIONS = {"nopython": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: Callable[..., Any]) -> Any:
    """Compile, on first use, a function that Python calls. It releases the GIL and is cached on disk."""
    compiled = numba.jit(**_OPTIONS, nogil=True, pipeline_class=_Compiler)(function)
    compiled._cache = KernelCache(compiled.py_func, (_OPTIONS, _Compiler))
    return compiled


def kernel_around(inner: Any, function: Any) -> Any:
    """Compile a closure over the step `inner`, and cache it under the name of that step's module."""
    function.__qualname__ = f"{inner.python.__module__.rpartition('.')[2]}_{function.__name__}"
    return kernel(function)


def step(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call, into them. Its arguments are passed by position.

    It can't allocate, and in return its arrays need no reference counts, which threads would fight over.
    """

    def call(typing_context: Any, *args: Any) -> Any:
        compiled = compile_step(function, tuple(map(types.unliteral, args)))

        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            context.add_linking_libs([compiled.library])
            arguments = cgutils.unpack_tuple(builder, values[0], len(args))
            result = context.call_internal(builder, compiled.fndesc, compiled.signature, arguments)
            return impl_ret_borrowed(context, builder, compiled.signature.return_type, result)

        return compiled.signature.return_type(types.StarArgTuple(compiled.signature.args)), generate

    call.__name__ = function.__name__
    declared = intrinsic(call)
    declared.python = function
    return declared


@functools.cache
def compile_step(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    options = {**_OPTIONS, "no_cpython_wrapper": True, "forceinline": True, "_nrt": False}
    flags = cpu_target.options.parse_as_flags(compiler.Flags(), options)
    flags.no_compile = True
    context = cpu_target.target_context
    library = _Unfinished(context.codegen(), function.__qualname__)
    return _Compiler(cpu_target.typing_context, context, library, args, None, flags, {}).compile_extra(
        function
    )


class _Unfinished(JITCodeLibrary):
    """A step's code. Only the kernel that takes it in is optimised and made into machine code."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _Compiler(compiler.Compiler):
    def compile_extra(self, function: Any) -> Any:
        scope = function.__globals__ | BUILTINS
        quick = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
        quick.__qualname__ = function.__qualname__
        with contextlib.ExitStack() as stack:
            if gc.isenabled():  # The collector would walk all of torch's objects again and again.
                gc.disable()
                stack.callback(gc.enable)
            return super().compile_extra(quick)
