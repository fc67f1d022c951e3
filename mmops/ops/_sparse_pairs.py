"""Converting between a rulebook's tables and mmcv's lists of pairs.

mmcv has `pairs`, `(taps, 2, N)`, with input rows over output rows and padded with -1, and each tap's count.
"""

from __future__ import annotations

import torch
from torch import Tensor

from mmops.ops._checks import INTEGER_DTYPES, as_int, check_tensor


def pairs_of(targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the pairs, in the order of their input rows, and the counts."""
    is_unlinked, inputs = (targets < 0).sort(dim=1, stable=True)
    pairs = torch.stack([inputs.int(), targets.gather(1, inputs)], 1).masked_fill(is_unlinked[:, None], -1)
    return pairs, (targets >= 0).sum(1, dtype=torch.int32)


def tables_of(
    features: Tensor, pairs: Tensor, counts: Tensor, out_rows: int, inverse: bool = False
) -> tuple[Tensor, Tensor]:
    """Return `sources` and `targets`. With `inverse`, each pair is followed from its second row."""
    check_tensor("features", features, ("N", "C"))
    check_tensor("indice_pairs", pairs, ("taps", 2, "N"), dtypes=INTEGER_DTYPES)
    check_tensor("indice_pair_num", counts, (pairs.shape[0],), dtypes=INTEGER_DTYPES)
    pairs, counts = pairs.to(features.device), counts.to(features.device)
    is_pair = torch.arange(pairs.shape[2], device=pairs.device) < counts[:, None]
    inputs, outputs = (pairs[:, 1], pairs[:, 0]) if inverse else (pairs[:, 0], pairs[:, 1])
    out_rows = as_int("num_activate_out", out_rows, 0)
    return _table(outputs, inputs, is_pair, out_rows), _table(inputs, outputs, is_pair, features.shape[0])


def _table(rows: Tensor, linked: Tensor, is_pair: Tensor, count: int) -> Tensor:
    fits = is_pair & (rows >= 0) & (rows < count)
    table = rows.new_full((rows.shape[0], count + 1), -1, dtype=torch.int32)  # The last takes the padding.
    table = table.scatter_(1, rows.long().where(fits, count), linked.int())[:, :count].contiguous()
    if rows.is_cpu and not torch.compiler.is_compiling():
        wrong = ((table >= 0).sum(1) != is_pair.sum(1)).nonzero()
        if len(wrong):
            raise ValueError(
                f"tap {int(wrong[0])} of indice_pairs names a row twice, or one that is out of range"
            )
    return table
