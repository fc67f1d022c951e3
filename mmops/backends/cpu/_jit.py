"""Compiling kernels, and keeping them on disk."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import serialize
from numba.core.caching import FunctionCache

# No fastmath: it would let NaN slip through the range checks, and round unlike the reference.
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: Callable[..., Any]) -> Any:
    """Compile, on first use, a function that Python calls. It releases the GIL and is cached on disk."""
    compiled = numba.njit(**_OPTIONS)(function)
    with contextlib.suppress(RuntimeError):  # With no writable folder at all, each process compiles.
        compiled._cache = _KernelCache(function)
    return compiled


def kernel_around(inner: Any, function: Any) -> Any:
    """Compile a closure over the step `inner`, and cache it under that step's name and source."""
    function.__qualname__ = f"{inner.__module__.rpartition('.')[2]}{inner.__name__}"
    return kernel(function)


def step(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call, into them.

    It can't allocate, and in return its arrays need no reference counts, which threads would fight over.
    """
    return numba.njit(**_OPTIONS, no_cpython_wrapper=True, forceinline=True, _nrt=False)(function)


@functools.cache
def _shared_sources() -> bytes:
    return b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("_*.py")))


class _KernelCache(FunctionCache):
    """One self-checking file for each compiled kernel, written atomically.

    Numba's own cache misses changes to the steps that a kernel calls, raises on a damaged file, and has
    an index that concurrent processes overwrite.
    """

    def _file(self, signature: Any, codegen: Any) -> Path:
        build = (str(signature), codegen.magic_tuple(), numba.__version__, numba.config.BOUNDSCHECK)
        return Path(
            self.cache_path, f"{self._impl.filename_base}.{_digest(repr(build).encode()).hex()[:16]}.nbc"
        )

    def _seal(self, payload: bytes) -> bytes:
        closed_over = [cell.cell_contents for cell in self._py_func.__closure__ or ()]
        functions = [each for each in (self._py_func, *closed_over) if hasattr(each, "__code__")]
        sources = [Path(each.__code__.co_filename).read_bytes() for each in functions]
        return _digest(b"".join([_shared_sources(), *sources, payload]))

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        with contextlib.suppress(OSError):
            stored = self._file(signature, context.codegen()).read_bytes()
            seal, payload = stored[:32], stored[32:]
            if seal == self._seal(payload):
                return self._impl.rebuild(context, pickle.loads(payload))
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if not self._impl.check_cachable(result):
            return
        payload = serialize.dumps(self._impl.reduce(result))
        with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=self.cache_path) as folder:
            draft = Path(folder, "kernel")
            draft.write_bytes(self._seal(payload) + payload)
            os.replace(draft, self._file(signature, result.codegen))


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
