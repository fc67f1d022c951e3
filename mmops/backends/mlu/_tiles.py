"""Cambricon's rules for a kernel, and cutting work into tiles that keep them.

A tile is what one core holds in its on-chip memory. One launch covers a wave: a tile for each core.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch

DTYPES = (torch.float32, torch.float16)
ELEMENT_LIMIT = 2**31  # Indices are int32.
ON_CHIP_BYTES = 384 * 1024
ALIGNMENT = 128
CORES = 16
# In either dtype a multiple of the alignment, and narrow enough to leave room for a few hundred pixels.
CHANNELS_A_TILE = 128


class PoolingTile(NamedTuple):
    """So many bins, each with a window of rows x columns pixels, of so many channels."""

    bins: int
    rows: int
    columns: int
    channels: int

    @property
    def nbytes(self) -> int:
        """Two float32 vectors a pixel, one for its bin, and a pixel's index, mask and three weights."""
        vector = -(-self.channels * 4 // ALIGNMENT) * ALIGNMENT
        return self.bins * (self.rows * self.columns * (2 * vector + 20) + vector)


def plan_pooling(rows: int, columns: int, channels: int) -> PoolingTile:
    """Fit as many whole windows as a core has room for; or, of a window that is too large, a part."""
    tile = PoolingTile(1, rows, columns, min(channels, CHANNELS_A_TILE))
    while tile.nbytes > ON_CHIP_BYTES:
        longer = "rows" if tile.rows > tile.columns else "columns"
        tile = tile._replace(**{longer: (getattr(tile, longer) + 1) // 2})
    return tile._replace(bins=ON_CHIP_BYTES // tile.nbytes)


def spans(count: int, step: int) -> Iterator[slice]:
    return (slice(start, start + step) for start in range(0, count, step))


def too_large(**elements: int) -> str | None:
    """Return the reason to refuse the first of the named tensors that int32 can't index."""
    for name, count in elements.items():
        if count >= ELEMENT_LIMIT:
            return f"takes fewer than 2^31 elements, and {name} has {count:,}"
    return None
