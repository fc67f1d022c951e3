"""Declaring and launching Triton kernels."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.compiler import CompiledKernel

from mmops import KernelUnavailable
from mmops.backends.cuda import INTERPRETED
from mmops.backends.cuda._runtime.kept_kernels import KeptKernels

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
# A launch option. Left to itself, NVIDIA's assembler spills a few registers to fit more warps.
NO_SPILLS = {} if torch.version.hip else {"maxnreg": 255}


class Launcher:
    """A Triton kernel, launched as `name[programs](*args)` on the device of its first argument.

    Triton compiles a kernel again when an integer becomes 1 or a multiple of 16. A parameter annotated
    `tl.int32` or `tl.int64` is exempt, so annotate every size that changes from call to call.

    The grid has one axis, because CUDA's other two end at 65,535. Products are not fused into sums, so
    that coordinates round as those of `reference` do; call `tl.fma` where the speed matters.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        parameters = inspect.signature(function).parameters.values()
        sizes = [each.name for each in parameters if str(each.annotation).endswith(("int32", "int64"))]
        self.jitted = triton.jit(function, do_not_specialize=sizes)
        self._kept = KeptKernels(self.jitted)

    def __getitem__(self, programs: int) -> Callable[..., None]:
        return functools.partial(self._launch, programs)

    def _launch(self, programs: int, *args: Any, **options: Any) -> None:
        if args[0].is_cuda and args[0].get_device() != torch.cuda.current_device():
            with torch.cuda.device_of(args[0]):
                return self._launch(programs, *args, **options)
        if self._kept.launch(programs, args, options):
            return
        if not INTERPRETED:
            self._kept.keep(self._load(args, options), args, options)
        with np.errstate(all="ignore"):  # The interpreter would warn of each NaN in a masked lane.
            self.jitted[(programs,)](*args, enable_fp_fusion=False, **options)

    def compile(self, args: tuple[Any, ...], options: dict[str, Any]) -> CompiledKernel:
        """Return the variant for these arguments and the current device."""
        return self.jitted.warmup(*args, grid=(1,), enable_fp_fusion=False, **options)

    def _load(self, args: tuple[Any, ...], options: dict[str, Any]) -> CompiledKernel:
        """Do all that precedes a launch, so that the call can go elsewhere if some of it fails.

        Earlier launches of the same call have written only to tensors that it made, which are dropped.
        """
        try:
            compiled = self.compile(args, options)
            compiled[(1, 1, 1)]  # This builds the launcher, and loads the binary.
        except Exception as error:
            cause: BaseException = error
            while cause.__cause__ is not None:  # An error in a step is wrapped once for each caller.
                cause = cause.__cause__
            reason = f"Triton can't build {self.jitted.__name__}: {type(cause).__name__}: {cause}"
            raise KernelUnavailable(reason) from error
        return compiled


def kernel(function: Callable[..., None]) -> Launcher:
    """Make a function launchable. The steps that it calls are plain `triton.jit` functions."""
    return Launcher(function)


def blocks(count: int, block: int) -> int:
    return -(-count // block)


def block_for(count: int, largest: int, smallest: int = 1) -> int:
    """Return the power of two that covers `count`, within limits. Each value is compiled separately."""
    return max(min(1 << (count - 1).bit_length(), largest), smallest)


def summed_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def index_type(*element_counts: int) -> tl.dtype:
    """Return the integer type for offsets below these counts, as a `tl.constexpr` argument.

    int32 is quicker. The margin leaves room for the masked lanes at the end of a block.
    """
    return tl.int32 if max(element_counts) < 2**31 - 2**24 else tl.int64
