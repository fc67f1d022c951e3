"""The instruction set that kernels are compiled for, and what it decides about how they are written.

Numba would compile for this model of processor. A whole level of the architecture is as fast, and lets a
cache that was made on one host serve others.
"""

from __future__ import annotations

import platform
import sys
from typing import NamedTuple

import numba
from llvmlite import binding


class InstructionSet(NamedTuple):
    """`cpu` and `features` are LLVM's names."""

    name: str
    cpu: str
    features: tuple[str, ...] = ()


# Each level has the features of those before it, and these.
_X86_LEVELS = {
    "x86-64-v2": "cx16 popcnt sahf sse3 sse4.1 sse4.2 ssse3",
    "x86-64-v3": "avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave",
    "x86-64-v4": "avx512bw avx512cd avx512dq avx512f avx512vl",
    "x86-64-v4+vbmi": "avx512vbmi",  # Shuffles a whole vector of bytes, for the image kernels.
}


def choose(machine: str, cpu: str, features: str) -> InstructionSet:
    """Return the best set that a processor has. `features` is as "+avx,-avx2"; `cpu` may name a level."""
    if machine.lower() in ("arm64", "aarch64"):
        return InstructionSet("aarch64", "apple-m1" if sys.platform == "darwin" else "generic", ("+neon",))
    present = tuple(each for each in features.split(",") if each.startswith("+"))
    if machine.lower() not in ("amd64", "x86_64"):
        return InstructionSet(machine, cpu, present)
    best = InstructionSet("x86-64", "x86-64")
    for level, added in _X86_LEVELS.items():
        needed = (*best.features, *(f"+{each}" for each in added.split()))
        if cpu == best.name or not set(needed) <= set(present):
            break
        best = InstructionSet(level, level.partition("+")[0], needed)
    return best


def _host_features() -> str:
    if numba.config.CPU_FEATURES is not None:  # `NUMBA_CPU_NAME=generic` makes it empty.
        return numba.config.CPU_FEATURES
    try:
        features = binding.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM can't tell on this system.
        return ""
    return features if numba.config.ENABLE_AVX else features.replace("+avx", "-avx")


TARGET = choose(platform.machine(), numba.config.CPU_NAME or binding.get_host_cpu_name(), _host_features())

# Without AVX-512 a vector takes two or four registers, and a masked store costs ten or more plain ones.
HAS_WIDE_REGISTERS = "+avx512f" in TARGET.features
CONVERTS_FLOAT16 = "+f16c" in TARGET.features or TARGET.name == "aarch64"
