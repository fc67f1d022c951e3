"""Runs compiled Triton kernels on the host, through Triton's own launcher and a stand-in libcuda.

    __init__.py     puts the stand-in under Triton and the `cuda` backend
    driver.cpp      the functions of libcuda that Triton calls
    parser.cpp      PTX to instructions
    scheduler.cpp   programs, warps, branches and barriers
    memory.cpp      bounds, alignment and races
    table.h         how to add an instruction
    instructions/   the table's rows, by subject

docs/cuda.md says what it finds, and what it can't.
"""

import contextlib
import ctypes
import functools
import threading
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.backends.nvidia.driver import CudaDriver, CudaLauncher

from mmops.backends.cuda._runtime import launch
from mmops.bench.stand_in import standing_in
from tests.cuda.emulator.build import build

# The last whose `tl.dot` is `mma`. From sm_90 on it is `wgmma`, which the table lacks.
ARCHITECTURE = 80


class Counts(ctypes.Structure):
    """What the emulator has run. An instruction or a request is a warp's; a sector has 32 bytes."""

    _fields_ = [
        (name, ctypes.c_int64)
        for name in (
            *("launches", "programs", "instructions", "barriers"),
            *(
                f"{access}_{unit}"
                for access in ("load", "store", "atomic")
                for unit in ("requests", "sectors")
            ),
        )
    ]

    def __repr__(self):
        return ", ".join(f"{getattr(self, name):,} {name}" for name, _ in self._fields_)


class _Argument(ctypes.Structure):
    _fields_ = [("name", ctypes.c_char_p)] + [
        (name, ctypes.c_uint64) for name in ("start", "bytes", "itemsize")
    ]


def _tensors_in(name, value):
    if isinstance(value, tuple):
        for each in value:
            yield from _tensors_in(name, each)
    elif isinstance(value, torch.Tensor) and value.numel():
        last = sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
        yield _Argument(name.encode(), value.data_ptr(), (last + 1) * value.itemsize, value.itemsize)


class _Launcher(CudaLauncher):
    """Triton's launcher, which first tells the emulator where the kernel may reach."""

    _one_at_a_time = threading.Lock()

    def __init__(self, source, metadata):
        super().__init__(source, metadata)
        self._names = source.fn.arg_names

    def __call__(self, *args):
        named = zip(self._names, args[-len(self._names) :], strict=True)
        tensors = [each for name, value in named for each in _tensors_in(name, value)]
        with self._one_at_a_time:
            _libcuda().emulator_set_arguments((_Argument * len(tensors))(*tensors), len(tensors))
            super().__call__(*args)


@functools.cache
def _libcuda():
    path = build()
    triton.knobs.nvidia.libcuda_path = str(path.parent)
    library = ctypes.CDLL(path)
    library.emulator_counts.restype = ctypes.POINTER(Counts)
    return library


@functools.cache
def _driver():
    _libcuda()
    driver = CudaDriver()
    driver.launcher_cls = _Launcher
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda device: 0
    driver.get_current_target = lambda: GPUTarget("cuda", ARCHITECTURE, 32)
    return driver


@contextlib.contextmanager
def stopping_at_ptx():
    """Make Triton skip NVIDIA's assembler. What it compiles is cached apart from real binaries."""
    with (
        mock.patch.object(CUDABackend, "make_cubin", lambda self, ptx, *_: ptx.encode()),
        mock.patch.object(CUDABackend, "hash", lambda self: f"ptx-{self.target.arch}"),
    ):
        yield


@contextlib.contextmanager
def emulated():
    """Let Triton launch kernels on CPU tensors, and the `cuda` backend serve them while it is pinned."""
    if torch.cuda.is_available():
        raise RuntimeError("the emulator replaces libcuda, which torch is using: run on the GPU instead")
    # A kernel that does not compile must fail its test, and not fall back.
    with (
        standing_in(_driver()),
        stopping_at_ptx(),
        mock.patch.object(launch, "KernelUnavailable", RuntimeError),
    ):
        yield


@contextlib.contextmanager
def counted():
    """Yield `Counts` that, once the block has ended, hold what it ran. They are a model, not a speed."""
    totals, counts = _libcuda().emulator_counts().contents, Counts()
    before = Counts.from_buffer_copy(totals)
    yield counts
    for name, _ in Counts._fields_:
        setattr(counts, name, getattr(totals, name) - getattr(before, name))
