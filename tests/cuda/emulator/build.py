"""Building the stand-in libcuda, a file at a time, in Triton's cache."""

import fcntl
import hashlib
import subprocess
from pathlib import Path

import triton

_SOURCES = Path(__file__).parent
_CUDA_HEADERS = Path(triton.__file__).parent / "backends" / "nvidia" / "include"
# A product and a sum must round twice unless the PTX says `fma`, and integers must wrap.
_FLAGS = ["-std=c++20", "-O2", "-march=native", "-fPIC", "-ffp-contract=off", "-fno-math-errno", "-fwrapv"]


def _digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _make(target, *arguments):
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Another process may be making it.
            if not target.exists():
                partial = target.with_suffix(".partial")
                subprocess.run(["g++", *arguments, "-o", partial], check=True)
                partial.rename(target)
    return target


def build():
    """Return the path of a `libcuda.so.1` made from the sources as they are now."""
    cache = Path(triton.knobs.cache.dir, "ptx-emulator")
    headers = [path.read_bytes() for path in sorted(_SOURCES.rglob("*.h"))]
    objects = [
        _make(
            cache / f"{_digest(path.read_bytes(), headers, _FLAGS)}.o",
            *_FLAGS,
            f"-I{_CUDA_HEADERS}",
            "-c",
            path,
        )
        for path in sorted(_SOURCES.rglob("*.cpp"))
    ]
    folder = cache / _digest(objects)
    for name in ("libcuda.so", "libcuda.so.1"):  # Triton 3.4 links to the first, and loads the second.
        library = _make(folder / name, "-shared", "-Wl,-soname,libcuda.so.1", "-Wl,-Bsymbolic", *objects)
    return library
