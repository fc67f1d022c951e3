"""Keeping compiled kernels on disk."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import pickle
import sys
import tempfile
import time
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys
from numba.misc.appdirs import user_cache_dir

from mmops.backends import cpu
from mmops.backends.cpu._runtime.fingerprint import fingerprint

# How long a kernel outlives a change to its code. Another branch or installation may still be using it.
_OUTDATED_SECONDS = 7 * 24 * 3600


def folders() -> list[Path]:
    """Return where kernels are looked for. They are written to the first folder that allows it."""
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(chosen, "mmops")]
    return [Path(cpu.__path__[0], "__pycache__"), Path(user_cache_dir("mmops", appauthor=False))]


class KernelCache(NullCache):
    """One self-checking file for each compiled kernel, written atomically.

    Numba's own cache misses changes to the steps that a kernel calls, raises on a damaged file, and has
    an index that concurrent processes overwrite.
    """

    def __init__(self, function: FunctionType, compiler: object) -> None:
        self._function, self._compiler = function, compiler

    @functools.cached_property
    def _edition(self) -> str:
        return fingerprint(self._function, self._compiler)[:16]

    def _stem(self, signature: Any, codegen: Any) -> str:
        build = (str(signature), codegen.magic_tuple(), numba.__version__, numba.config.BOUNDSCHECK)
        variant = _digest(repr((build, sys.implementation.cache_tag)).encode()).hex()[:16]
        name = self._function.__qualname__.replace("<locals>.", "").strip("<>")
        return f"{self._function.__module__.rpartition('.')[2]}.{name}.{variant}"

    def load_overload(self, signature: Any, context: Any) -> Any:
        name = f"{self._stem(signature, context.codegen())}.{self._edition}.nbc"
        for folder in folders():
            with contextlib.suppress(OSError):
                stored = (folder / name).read_bytes()
                seal, payload = stored[:32], stored[32:]
                if seal == _digest(payload):
                    rtsys.initialize(context)  # Numba's own cache would import its whole compiler here.
                    return CompileResult._rebuild(context, *pickle.loads(payload))
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if result.library.has_dynamic_globals:  # It holds an address in this process.
            return
        stem, payload = self._stem(signature, result.codegen), serialize.dumps(result._reduce())
        for folder in folders():
            with contextlib.suppress(OSError):
                _write(folder / f"{stem}.{self._edition}.nbc", _digest(payload) + payload)
                for file in folder.glob(f"{stem}.*.nbc"):
                    if file.stat().st_mtime < time.time() - _OUTDATED_SECONDS:
                        file.unlink()
                return


def _write(file: Path, content: bytes) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=file.parent) as folder:
        draft = Path(folder, "kernel")
        draft.write_bytes(content)
        os.replace(draft, file)


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
