"""Memory for large tensors, which is kept for the next call.

The C allocator gives a large block back to the system when it is freed, and the system must then clear
fresh pages for the next. That takes about as long as a kernel does. All but small blocks are marked
`MADV_FREE`, so the system still takes their pages as soon as anything else needs them.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import sys
import weakref
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mmops.backends.cpu._runtime import torch_private

SMALLEST = 4 << 20
_MOST_BLOCKS, _MOST_BYTES = 32, 1 << 30
_SHARE_OF_A_CAP = 64
_HUGE_PAGE = 2 << 20
_SMALL = 8 << 20  # Marking a block stops the other cores, which would show in a call as short as these.

if sys.platform == "linux":
    import resource

    # Unlike `mmap.madvise`, it does not raise for memory that has been locked.
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


@dataclass(eq=False)
class _Loan:
    block: mmap.mmap
    returned: list[mmap.mmap] = field(default_factory=list)  # It gets the block once nothing uses that.
    watcher: weakref.ref[memoryview] | None = None


# The latest loans, oldest first. A block that is not among them is unmapped when its tensor is freed. Any
# thread may allocate, and a signal handler may raise anywhere, so each change is one call of the list.
_loans: list[_Loan] = []


def available() -> bool:
    return sys.platform == "linux" and hasattr(mmap, "MADV_FREE") and bool(torch_private.storage_fields())


def allocate(size: int, dtype: torch.dtype) -> Tensor:
    """Return a flat tensor of `size` bytes. Its block is kept once nothing uses its storage."""
    loan = _Loan(_reuse(size) or _map(size))
    buffer = memoryview(loan.block)[:size]
    tensor = torch.frombuffer(buffer, dtype=dtype)
    torch_private.make_resizable(tensor.untyped_storage())
    most_bytes = _most_bytes()
    if len(loan.block) <= most_bytes:
        _watch(loan, buffer, tensor.data_ptr())
        _loans.append(loan)
    with contextlib.suppress(IndexError):  # Another thread has emptied the list.
        while len(_loans) > _MOST_BLOCKS or sum([len(each.block) for each in _loans]) > most_bytes:
            del _loans[0]
    return tensor


def release() -> None:
    """Give all kept blocks back to the system. Those in use follow when they are freed."""
    _loans.clear()


def kept_bytes() -> int:
    return sum(len(loan.block) for loan in _loans if loan.returned)


def _most_bytes() -> int:
    """Under `ulimit -v` or `-d` even marked blocks count, and could make anybody's allocation fail."""
    caps = [resource.getrlimit(each)[0] for each in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return min([_MOST_BYTES, *(cap // _SHARE_OF_A_CAP for cap in caps if cap != resource.RLIM_INFINITY)])


def _watch(loan: _Loan, buffer: memoryview, address: int) -> None:
    """When `buffer` dies, mark its block, and then return it.

    The callback is made of built-in functions alone. In Python code a signal handler could run, and what a
    callback raises is dropped.
    """
    steps = [map(loan.returned.append, [loan.block])]
    if len(loan.block) > _SMALL:
        steps.insert(0, map(_madvise, [address], [len(loan.block)], [mmap.MADV_FREE]))
    loan.watcher = weakref.ref(buffer, functools.partial(next, zip(*steps, strict=False)))


def _reuse(size: int) -> mmap.mmap | None:
    for loan in reversed(_loans):  # The newest is the likeliest to be in a cache.
        if loan.returned and size <= len(loan.block) <= 2 * size:
            with contextlib.suppress(ValueError):  # Another thread was quicker.
                _loans.remove(loan)
                return loan.block
    return None


def _map(size: int) -> mmap.mmap:
    """Leave room for the next call to be somewhat larger. Pages that are never written cost nothing."""
    unit = max(1 << size.bit_length() - 3, _HUGE_PAGE)
    try:
        block = mmap.mmap(-1, -(-size // unit) * unit, mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        release()
        try:
            block = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        except (OSError, OverflowError) as error:
            raise MemoryError(f"can't allocate {size:,} bytes") from error
    with contextlib.suppress(OSError):  # A system may be built without huge pages.
        block.madvise(mmap.MADV_HUGEPAGE)
    return block
