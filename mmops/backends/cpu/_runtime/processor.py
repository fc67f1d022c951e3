"""The instruction set that kernels are compiled for, and what it decides about how they are written.

Numba would use every extension of this model of processor. Kernels keep to a level of the architecture, so
that a cache which was made on one host serves others.
"""

from __future__ import annotations

import platform
import sys
from typing import NamedTuple

import numba
from llvmlite import binding


class InstructionSet(NamedTuple):
    name: str
    features: tuple[str, ...]


# Each level has LLVM's features of those before it, and these.
_X86_BASELINE = ("64bit", "cmov", "cx8", "fxsr", "mmx", "sse", "sse2")
_X86_LEVELS = {
    "x86-64-v2": "cx16 popcnt sahf sse3 sse4.1 sse4.2 ssse3",
    "x86-64-v3": "avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave",
    "x86-64-v4": "avx512bw avx512cd avx512dq avx512f avx512vl",
    "x86-64-v4+vbmi": "avx512vbmi",  # Shuffles a whole vector of bytes, for the image kernels.
}


def choose(machine: str, cpu: str, features: str) -> InstructionSet:
    """Return the best set that a processor has. `features` is as "+avx,-avx2"; `cpu` may name a level."""
    present = tuple(each[1:] for each in features.split(",") if each.startswith("+"))
    if machine.lower() in ("arm64", "aarch64"):
        return InstructionSet("aarch64", ("neon",))
    if machine.lower() not in ("amd64", "x86_64"):
        return InstructionSet(f"{machine}-{cpu}", present)
    best = InstructionSet("x86-64", ())
    for level, added in _X86_LEVELS.items():
        if cpu == best.name or not set(added.split()) <= set(present):
            break
        best = InstructionSet(level, (*best.features, *added.split()))
    return best


def llvm_target() -> tuple[str, str]:
    """Return the processor and the features to compile for.

    On x86 the code is tuned for this host, with whatever it has beyond `TARGET` switched off. Tuned for the
    level, some kernels take up to twice as long. On ARM, LLVM does not list all that a model's name implies.
    """
    wanted = [f"+{each}" for each in TARGET.features]
    if TARGET.name == "aarch64":
        return "apple-m1" if sys.platform == "darwin" else "generic", ",".join(wanted)
    if not TARGET.name.startswith("x86-64"):
        return _cpu(), ",".join(wanted)
    # `evex512` is no extension, but how some versions of LLVM say that AVX-512 has its full width.
    others = [each[1:] for each in _detected_features().split(",") if each]
    unwanted = [f"-{each}" for each in others if each not in (*_X86_BASELINE, "evex512")]
    return _cpu() if unwanted else "x86-64", ",".join(unwanted + wanted)


def _cpu() -> str:
    return numba.config.CPU_NAME or binding.get_host_cpu_name()


def _detected_features() -> str:
    try:
        return binding.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM can't tell on this system.
        return ""


def _allowed_features() -> str:
    if numba.config.CPU_FEATURES is not None:  # `NUMBA_CPU_NAME=generic` makes it empty.
        return numba.config.CPU_FEATURES
    return _detected_features() if numba.config.ENABLE_AVX else _detected_features().replace("+avx", "-avx")


TARGET = choose(platform.machine(), _cpu(), _allowed_features())

# Without AVX-512 a vector takes two or four registers, and a masked store costs ten or more plain ones.
HAS_WIDE_REGISTERS = "avx512f" in TARGET.features
CONVERTS_FLOAT16 = "f16c" in TARGET.features or TARGET.name == "aarch64"
