"""Keeping compiled kernels on disk."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import pickle
import tempfile
from pathlib import Path
from typing import Any

import numba
from numba.core import serialize
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys


class KernelCache(FunctionCache):
    """One self-checking file for each compiled kernel, written atomically.

    Numba's own cache misses changes to the steps that a kernel calls, raises on a damaged file, and has
    an index that concurrent processes overwrite.
    """

    def _file(self, signature: Any, codegen: Any) -> Path:
        build = (str(signature), codegen.magic_tuple(), numba.__version__, numba.config.BOUNDSCHECK)
        name = f"{self._impl.filename_base}.{_digest(repr(build).encode()).hex()[:16]}.nbc"
        return Path(self.cache_path, name)

    def _seal(self, payload: bytes) -> bytes:
        closed_over = [cell.cell_contents for cell in self._py_func.__closure__ or ()]
        steps = [each.python for each in closed_over if hasattr(each, "python")]
        sources = [Path(each.__code__.co_filename).read_bytes() for each in (self._py_func, *steps)]
        return _digest(b"".join([_shared_sources(), *sources, payload]))

    def load_overload(self, signature: Any, context: Any) -> Any:
        with contextlib.suppress(OSError):
            stored = self._file(signature, context.codegen()).read_bytes()
            seal, payload = stored[:32], stored[32:]
            if seal == self._seal(payload):
                rtsys.initialize(context)  # Numba's own cache would import its whole compiler here.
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


@functools.cache
def _shared_sources() -> bytes:
    return b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("_*.py")))


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
