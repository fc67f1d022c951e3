"""Memory for large tensors, which is kept for the next call.

The C allocator gives a large block back to the system when it is freed, and the system must then clear
fresh pages for the next. That takes about as long as a kernel does. All but small blocks are marked
`MADV_FREE`, so the system still takes their pages as soon as anything else needs them.
"""

from __future__ import annotations

import contextlib
import mmap
import sys
import weakref

import torch
from torch import Tensor

AVAILABLE = sys.platform == "linux" and hasattr(mmap, "MADV_FREE")
SMALLEST = 4 << 20
_MOST_BLOCKS, _MOST_BYTES = 8, 1 << 30
_HUGE_PAGE = 2 << 20
_SMALL = 8 << 20  # Marking a block stops the other cores, which would show in a call as short as these.

# Oldest first. A block can come back in any thread, and in the middle of a function here, so there is no
# lock: each change is one call of the list.
_kept: list[mmap.mmap] = []
_lent: dict[int, tuple[object, mmap.mmap]] = {}


def allocate(size: int, dtype: torch.dtype) -> Tensor:
    """Return a flat tensor of `size` bytes. Its block is kept once nothing uses its storage."""
    block = _reuse(size) or _map(size)
    loan = memoryview(block)[:size]
    watcher = weakref.ref(loan, _keep)
    _lent[id(watcher)] = watcher, block
    return torch.frombuffer(loan, dtype=dtype)


def release() -> None:
    """Give all kept blocks back to the system."""
    _kept.clear()


def _reuse(size: int) -> mmap.mmap | None:
    for block in reversed(_kept):  # The newest is the likeliest to be in a cache.
        if size <= len(block) <= 2 * size:
            try:
                _kept.remove(block)
            except ValueError:  # Another thread was quicker.
                continue
            return block
    return None


def _map(size: int) -> mmap.mmap:
    """Leave room for the next call to be somewhat larger. Pages that are never written cost nothing."""
    unit = max(1 << size.bit_length() - 3, _HUGE_PAGE)
    try:
        block = mmap.mmap(-1, -(-size // unit) * unit, mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"can't allocate {size:,} bytes") from error
    with contextlib.suppress(OSError):  # A system may be built without huge pages.
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def _keep(watcher: object) -> None:
    _, block = _lent.pop(id(watcher))
    try:
        if len(block) > _MOST_BYTES:
            return
        if len(block) > _SMALL:
            block.madvise(mmap.MADV_FREE)
        _kept.append(block)
        while len(_kept) > _MOST_BLOCKS or sum(map(len, _kept)) > _MOST_BYTES:
            _kept.pop(0)
    except (OSError, IndexError):  # Locked memory can't be marked, and so is not kept.
        pass
