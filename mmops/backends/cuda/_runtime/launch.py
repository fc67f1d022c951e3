"""Declaring and launching Triton kernels."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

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

    def __getitem__(self, programs: int) -> Callable[..., None]:
        def launch(first: Tensor, *args: Any, **options: Any) -> None:
            # The interpreter computes with NumPy, which would warn of each NaN in a masked lane.
            with torch.cuda.device_of(first), np.errstate(all="ignore"):
                self.jitted[(programs,)](first, *args, enable_fp_fusion=False, **options)

        return launch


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
