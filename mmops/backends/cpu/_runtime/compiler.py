"""Numba's compiler, made quicker and aimed at `processor.TARGET`. `numba_private` says if it can be used."""

from __future__ import annotations

import contextlib
import functools
import gc
from types import FunctionType
from typing import Any

from llvmlite.binding import ModuleRef
from numba import types
from numba.core import cgutils, compiler
from numba.core.codegen import JITCodeLibrary, JITCPUCodegen
from numba.core.cpu import CPUContext
from numba.core.imputils import impl_ret_borrowed
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.extending import intrinsic

from mmops.backends.cpu._runtime.builtins import BUILTINS
from mmops.backends.cpu._runtime.fingerprint import unique_name
from mmops.backends.cpu._runtime.processor import llvm_target

# No fastmath: it would let NaN slip through the range checks, and round unlike the reference.
OPTIONS = {"nopython": True, "error_model": "numpy", "no_cfunc_wrapper": True}


class _Codegen(JITCPUCodegen):
    def _get_host_cpu_name(self) -> str:
        return llvm_target()[0]

    def _get_host_cpu_features(self) -> str:
        return llvm_target()[1]


@functools.cache
def target_context() -> CPUContext:
    """Return Numba's context with a code generator of our own. The user's Numba code keeps Numba's."""
    rtsys.initialize(cpu_target.target_context)  # Enough for a cached kernel; a refresh would import it all.
    return cpu_target.target_context.subtarget(_internal_codegen=_Codegen("mmops"))


class _Compiler(compiler.Compiler):
    def __init__(self, typing_context: object, _: CPUContext, *args: object) -> None:
        super().__init__(typing_context, target_context(), *args)

    def symbol(self, function: FunctionType) -> str:
        return function.__qualname__

    def compile_extra(self, function: FunctionType) -> compiler.CompileResult:
        scope = function.__globals__ | BUILTINS
        quick = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
        quick.__qualname__ = self.symbol(function)
        with contextlib.ExitStack() as stack:
            if gc.isenabled():  # The collector would walk all of torch's objects again and again.
                gc.disable()
                stack.callback(gc.enable)
            return super().compile_extra(quick)


class KernelCompiler(_Compiler):
    def symbol(self, function: FunctionType) -> str:
        """Numba tells closures apart by a counter, which two processes that fill one cache would repeat."""
        return unique_name(function)


class _Unfinished(JITCodeLibrary):
    """A step's code. Only the kernel that takes it in is optimised and made into machine code."""

    def _optimize_functions(self, module: ModuleRef) -> None:
        module.data_layout = str(self.codegen.target_data)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


@functools.cache
def compile_inline(
    function: FunctionType, args: tuple[types.Type, ...], allocates: bool = False
) -> compiler.CompileResult:
    options = {**OPTIONS, "no_cpython_wrapper": True, "forceinline": True, "_nrt": allocates}
    flags = cpu_target.options.parse_as_flags(compiler.Flags(), options)
    flags.no_compile = True
    library = _Unfinished(target_context().codegen(), function.__qualname__)
    return _Compiler(cpu_target.typing_context, None, library, args, None, flags, {}).compile_extra(function)


def inline_step(function: FunctionType) -> Any:
    def call(typing_context: Any, *args: Any) -> Any:
        compiled = compile_inline(function, tuple(map(types.unliteral, args)))

        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            context.add_linking_libs([compiled.library])
            arguments = cgutils.unpack_tuple(builder, values[0], len(args))
            result = context.call_internal(builder, compiled.fndesc, compiled.signature, arguments)
            return impl_ret_borrowed(context, builder, compiled.signature.return_type, result)

        return compiled.signature.return_type(types.StarArgTuple(compiled.signature.args)), generate

    call.__name__ = function.__name__
    return intrinsic(call)
