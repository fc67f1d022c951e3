"""Greedy suppression, for any kind of box."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from mmops.backends.reference._chunks import chunks

_BLOCK = 512


def suppress(order: Tensor, suppresses: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Return those of the boxes in `order` that no earlier kept box suppresses.

    `suppresses(a, b)` takes two lists of box indices and returns a `(len(a), len(b))` mask.
    """
    kept = [order[:0]]
    while len(order):
        block, order = order[:_BLOCK], order[_BLOCK:]
        winners = block[_survivors(suppresses(block, block).triu(1))]
        kept.append(winners)
        rests = [order[part] for part in chunks(len(order), 4 * len(winners))]
        order = torch.cat([order[:0], *(rest[~suppresses(winners, rest).any(0)] for rest in rests)])
    return torch.cat(kept)


def _survivors(beats: Tensor) -> Tensor:
    """Iterate to the greedy answer. Each round settles at least one more box, and usually most."""
    alive = beats.new_ones(len(beats))
    while True:
        updated = ~(beats & alive[:, None]).any(0)
        if torch.equal(updated, alive):
            return alive
        alive = updated
