"""Each of Numba's private names that this backend uses, probed once, and what happens without it."""

from __future__ import annotations

import pkgutil
from collections.abc import Iterable

import numba

_CONTEXT = "numba.core.registry:cpu_target.target_context"


def _within(owner: str, names: str) -> list[str]:
    return [f"{owner}{name}" for name in names.split()]


# Intrinsics emit their code with these. Without one, the backend is unavailable.
FOR_INTRINSICS = (
    "numba.core.base:BaseContext",
    *_within("numba.core.cgutils:", "_StructProxy._getvalue alloca_once alloca_once_value do_boundscheck"),
    *_within(
        "numba.core.cgutils:", "for_range gep gep_inbounds get_or_insert_function make_anonymous_struct"
    ),
    *_within("numba.core.cgutils:", "for_range_slice memset pack_array raw_memcpy unpack_tuple voidptr_t"),
    *_within("numba.core.typing:", "Context Signature"),
    "numba.core.registry:cpu_target.typing_context.unify_types",
    *_within(f"{_CONTEXT}.", "add_linking_libs call_internal_no_propagate cast get_abi_sizeof get_constant"),
    *_within(f"{_CONTEXT}.", "get_data_type get_value_type insert_const_bytes make_array"),
    *_within(f"{_CONTEXT}.", "make_tuple populate_array"),
    # By their classes: the context would cache a `nrt` that is switched off, and hand it to its copies.
    *_within("numba.core.callconv:CPUCallConv.", "return_status_propagate return_user_exc"),
    *_within("numba.core.runtime.context:NRTContext.", "meminfo_alloc_aligned meminfo_data"),
)

# `compiler` and `cache` are built on these. Without one, plain `numba.jit` compiles in every process. That
# takes about twice as long, and the kernels are as fast.
FOR_COMPILER = (
    *_within(f"{_CONTEXT}.", "_internal_codegen call_internal subtarget"),
    "numba.core.caching:NullCache",
    *_within("numba.core.codegen:JITCPUCodegen.", "_get_host_cpu_features _get_host_cpu_name"),
    *_within("numba.core.codegen:JITCodeLibrary.", "_finalize_final_module _finalized has_dynamic_globals"),
    *_within("numba.core.codegen:JITCodeLibrary.", "_optimize_final_module _optimize_functions"),
    *_within("numba.core.compiler:", "CompileResult._rebuild CompileResult._reduce"),
    *_within("numba.core.compiler:", "Compiler.compile_extra Flags"),
    "numba.core.cpu:CPUContext",
    "numba.core.dispatcher:Dispatcher._compile_for_args",
    "numba.core.imputils:impl_ret_borrowed",
    "numba.core.registry:cpu_target.options.parse_as_flags",
    "numba.core.runtime:rtsys.initialize",
    "numba.core.serialize:dumps",
    "numba.misc.appdirs:user_cache_dir",
)


def why_missing(names: Iterable[str]) -> str | None:
    for name in names:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            return f"numba {numba.__version__} lacks {name.replace(':', '.')}"
    return None


WHY_UNAVAILABLE = "NUMBA_DISABLE_JIT is set" if numba.config.DISABLE_JIT else why_missing(FOR_INTRINSICS)
WHY_PLAIN_JIT = why_missing(FOR_COMPILER)
