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

import llvmlite
import numba
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.misc.appdirs import user_cache_dir

from mmops.backends.cpu._runtime import compiler
from mmops.backends.cpu._runtime.fingerprint import fingerprint, unique_name
from mmops.backends.cpu._runtime.processor import TARGET

# How long a kernel outlives a change to its code. Another branch or installation may still be using it.
_OUTDATED_SECONDS = 7 * 24 * 3600
_DIGEST_BYTES = 32


def folders() -> list[Path]:
    """Return where kernels are looked for. They are written to the first folder that allows it."""
    if chosen := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(chosen, "mmops")]
    own, users = Path(__file__).parents[1] / "__pycache__", Path(user_cache_dir("mmops", appauthor=False))
    return [users] if getattr(sys, "frozen", False) else [own, users]  # A bundle may be unpacked anew.


def contents(folder: Path) -> dict[str, list[Path]]:
    """Return a folder's kernels, by instruction set."""
    found: dict[str, list[Path]] = {}
    for file in sorted(folder.glob("*.*.*.*.kernel")):
        found.setdefault(file.name.partition(".")[0], []).append(file)
    return found


class KernelCache(NullCache):
    """One self-checking file for each compiled kernel, written atomically and named by its content.

    Numba's own cache misses changes to the steps that a kernel calls, serves one model of processor, raises
    on a damaged file, and has an index that concurrent processes overwrite.
    """

    def __init__(self, function: FunctionType) -> None:
        self._function = function

    def _name(self, signature: object) -> tuple[str, str]:
        """Return a file's name in two parts, of which the second changes with the kernel's code."""
        name, _, edition = unique_name(self._function).rpartition("_")
        variant = _digest(f"{_toolchain()} {_spelled(signature)}".encode()).hex()[:16]
        return f"{TARGET.name}.{name}.{variant}", f".{edition}.kernel"

    def load_overload(self, signature: object, context: object) -> CompileResult | None:
        for folder in folders():
            # A payload may name a class that has since been renamed or moved.
            with contextlib.suppress(OSError, ImportError, AttributeError):
                stored = (folder / "".join(self._name(signature))).read_bytes()
                seal, payload = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
                if seal == _digest(payload):
                    return CompileResult._rebuild(compiler.target_context(), *pickle.loads(payload))
        return None

    def save_overload(self, signature: object, result: CompileResult) -> None:
        if result.library.has_dynamic_globals:  # It holds an address in this process.
            return
        (stem, edition), payload = self._name(signature), serialize.dumps(result._reduce())
        for folder in folders():
            with contextlib.suppress(OSError):
                _write(folder / f"{stem}{edition}", _digest(payload) + payload)
                for file in folder.glob(f"{stem}.*.kernel"):
                    if file.stat().st_mtime < time.time() - _OUTDATED_SECONDS:
                        file.unlink()
                return


def _spelled(kind: object) -> str:
    """Numba's name for a named tuple leaves out the order of its fields."""
    if not isinstance(kind, tuple | numba.types.BaseTuple):
        return str(kind)
    return f"{getattr(kind, 'fields', '')}({', '.join(map(_spelled, kind))})"


@functools.cache
def _toolchain() -> str:
    versions = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__
    settings = llvmlite.binding.get_process_triple(), numba.config.BOUNDSCHECK, int(numba.config.OPT)
    return fingerprint(versions, settings, compiler.KernelCompiler, compiler.OPTIONS)


def _write(file: Path, content: bytes) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=file.parent) as folder:
        draft = Path(folder, "kernel")
        draft.write_bytes(content)
        os.replace(draft, file)


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()
