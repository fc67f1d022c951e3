"""What the processor that kernels are compiled for can do, where that decides how they are written."""

import platform

import numba
from numba.core.codegen import get_host_cpu_features

_FEATURES = (numba.config.CPU_FEATURES or get_host_cpu_features()).split(",")

# Without AVX-512 a vector takes two or four registers, and a masked store costs ten or more plain ones.
HAS_WIDE_REGISTERS = "+avx512f" in _FEATURES
CONVERTS_FLOAT16 = "+f16c" in _FEATURES or platform.machine().lower() in ("arm64", "aarch64")
