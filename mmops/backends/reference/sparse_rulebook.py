"""Sites become their cells' numbers, which are sorted and searched."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from mmops._sites import check_sites
from mmops.backends.reference import backend


@backend.kernel("sparse_rulebook")
def sparse_rulebook(
    indices: Tensor,
    batch_size: int,
    in_shape: list[int],
    out_shape: list[int],
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    kind: str,
) -> tuple[Tensor, Tensor, Tensor]:
    sites, out_sizes = indices.long(), [batch_size, *out_shape]
    check_sites(sites, batch_size, in_shape)
    steps, pads = sites.new_tensor([1, *stride]), sites.new_tensor([0, *padding])

    def reached() -> Iterator[Tensor]:
        """Yield, for each tap, the key of the output that each input reaches, or -1."""
        for tap in itertools.product(*map(range, kernel_size)):
            offset = sites.new_tensor([0, *tap]) * sites.new_tensor([1, *dilation]) - pads
            if kind == "transposed":
                yield _keys(sites * steps + offset, out_sizes)
            else:
                is_on_stride = ((sites - offset) % steps == 0).all(1)
                yield _keys((sites - offset) // steps, out_sizes).where(is_on_stride, -1)

    if kind == "submanifold":
        (out_keys, rows), out_sites = _keys(sites, out_sizes).sort(), sites
    else:
        out_keys = torch.cat([each[each >= 0] for each in reached()]).unique()
        rows, out_sites = torch.arange(len(out_keys), device=sites.device), _sites(out_keys, out_sizes)
    # A last key that nothing equals gives every search a place to end.
    out_keys, rows = (torch.cat([each, each.new_tensor([1 << 62])]) for each in (out_keys, rows))
    sources, targets = [], []
    for wanted in reached():
        place = torch.searchsorted(out_keys, wanted)
        inputs = (out_keys[place] == wanted).nonzero()[:, 0]
        outputs = rows[place[inputs]]
        sources.append(sites.new_full([len(out_sites)], -1).index_put((outputs,), inputs).int())
        targets.append(sites.new_full([len(sites)], -1).index_put((inputs,), outputs).int())
    return out_sites.to(torch.int32, copy=True), torch.stack(sources), torch.stack(targets)


def _keys(sites: Tensor, sizes: Sequence[int]) -> Tensor:
    """Number the sites' cells in row-major order; -1 outside the grid."""
    keys = sites[:, 0]
    for column, size in zip(sites.unbind(1)[1:], sizes[1:], strict=True):
        keys = keys * size + column
    return keys.where(((sites >= 0) & (sites < sites.new_tensor(sizes))).all(1), -1)


def _sites(keys: Tensor, sizes: Sequence[int]) -> Tensor:
    columns = []
    for size in reversed(sizes):
        columns.append(keys % size)
        keys = keys // size
    return torch.stack(columns[::-1], 1)
