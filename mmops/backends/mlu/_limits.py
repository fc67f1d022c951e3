"""What the kernels take, and how much memory they work in."""

from collections.abc import Iterator

import torch

DTYPES = (torch.float32, torch.float16)
ELEMENT_LIMIT = 2**31  # Indices are int32.
# Work is cut into chunks whose temporaries have about so many elements, 512 MB in float32. Each torch call
# tiles its own work over the cores, so a smaller chunk would only add calls.
CHUNK_ELEMENTS = 2**27


def spans(count: int, step: int) -> Iterator[slice]:
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def too_large(**elements: int) -> str | None:
    """Return the reason to refuse the first of the named tensors that int32 can't index."""
    for name, count in elements.items():
        if count >= ELEMENT_LIMIT:
            return f"takes fewer than 2^31 elements, and {name} has {count:,}"
    return None
