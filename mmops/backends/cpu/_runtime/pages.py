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
from collections.abc import Iterator
from dataclasses import dataclass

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


@dataclass(eq=False, slots=True)
class _Loan:
    block: mmap.mmap
    returned: list[mmap.mmap]  # It gets the block once nothing uses that.
    watcher: weakref.ref[memoryview]


# The latest loans, oldest first. A block that is not among them is unmapped when its tensor is freed. Any
# thread may allocate, and a signal handler may raise anywhere, so each change is one call of the list.
_loans: list[_Loan] = []


def available() -> bool:
    return sys.platform == "linux" and hasattr(mmap, "MADV_FREE") and bool(torch_private.storage_fields())


def allocate(size: int, dtype: torch.dtype) -> Tensor:
    """Return a flat tensor of `size` bytes. Its block is kept once nothing uses its storage."""
    reused = _reuse(size)
    block = reused or _map(size)
    buffer = memoryview(block)[:size]
    tensor = torch.frombuffer(buffer, dtype=dtype)
    torch_private.make_resizable(tensor.untyped_storage())
    if reused or _make_room(len(block)):
        _loans.append(_lend(block, buffer, tensor.data_ptr()))
    return tensor


def release() -> None:
    """Give all kept blocks back to the system. Those in use follow when they are freed."""
    _loans.clear()


def kept_bytes() -> int:
    return sum(len(loan.block) for loan in _loans if loan.returned)


def _make_room(size: int) -> bool:
    """Forget the oldest loans in favour of a new block, and return whether that may be kept."""
    # Under `ulimit -v` or `-d` even marked blocks count, and could make anybody's allocation fail.
    caps = [resource.getrlimit(each)[0] for each in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    room = min([_MOST_BYTES, *(cap // _SHARE_OF_A_CAP for cap in caps if cap != resource.RLIM_INFINITY)])
    fits = size <= room
    with contextlib.suppress(IndexError):  # Another thread has emptied the list.
        while len(_loans) >= _MOST_BLOCKS or sum([len(each.block) for each in _loans]) > room - size * fits:
            del _loans[0]
    return fits


def _lend(block: mmap.mmap, buffer: memoryview, address: int) -> _Loan:
    """When `buffer` dies, mark its block, and then return it.

    The callback is made of built-in functions alone. In Python code a signal handler could run, and what a
    callback raises is dropped.
    """
    returned: list[mmap.mmap] = []
    steps: Iterator[object] = map(returned.append, [block])
    if len(block) > _SMALL:
        steps = zip(map(_madvise, [address], [len(block)], [mmap.MADV_FREE]), steps, strict=False)
    return _Loan(block, returned, weakref.ref(buffer, functools.partial(next, steps)))


def _reuse(size: int) -> mmap.mmap | None:
    for loan in reversed(_loans):  # The newest is the likeliest to be in a cache.
        if loan.returned and size <= len(loan.block) <= 2 * size:
            try:
                _loans.remove(loan)
            except ValueError:  # Another thread was quicker.
                continue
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
