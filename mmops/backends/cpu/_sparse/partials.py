"""Adding up the parts of a weight's gradient, which tasks sum over runs of rows."""

from __future__ import annotations

from torch import Tensor

from mmops.backends.cpu._runtime.jit import kernel
from mmops.backends.cpu._runtime.memory import Array, empty, flat
from mmops.backends.cpu._runtime.threads import run_parts, thread_count
from mmops.backends.cpu._simd import LANES, load, store

# How many tasks differentiate a weight. It is fixed, so that the sums do not depend on the number of threads.
TASKS = 24
_WORK_PER_FLOAT = 4  # In multiply-adds.


@kernel
def _sum(first: int, end: int, total: Array, partials: Array) -> None:
    for at in range(first * LANES, end * LANES, LANES):
        running = load(partials, at)
        for later in range(at + len(total), len(partials), len(total)):
            running += load(partials, later)
        store(total, at, running)


def summed(partials: Tensor) -> Tensor:
    """Return `partials.sum(0)`, for whole vectors. Just after a kernel, torch takes longer."""
    total, parts = empty(partials.shape[1:], partials.dtype), flat(partials)
    run_parts(_sum, thread_count(len(parts) * _WORK_PER_FLOAT), total.numel() // LANES, flat(total), parts)
    return total
