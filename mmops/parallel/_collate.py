"""Making a batch of samples."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate
from torch.utils.data._utils import collate as torch_collate

from mmops.layout import Batch, LayoutTensor
from mmops.layout._containers import data_of, letters_of
from mmops.ops._checks import as_int
from mmops.parallel._containers import ELEMENT, kind_of
from mmops.parallel._data_container import DataContainer, with_data


def collate(batch: Sequence[Any], samples_per_gpu: int = 1) -> Any:
    """Collate as torch's `default_collate` does, but make `DataContainer`s into one chunk for each device.

    `LayoutTensor`s of one size are stacked under a new N axis, and those of several sizes become a `Batch`.
    `Batch`es are concatenated, and mmengine's data elements listed.

    Args:
        batch: The samples.
        samples_per_gpu: The samples in a chunk. The last chunk may have fewer.
    """
    if isinstance(batch, str | bytes | dict) or not hasattr(batch, "__getitem__"):
        raise TypeError(f"batch must be a list of samples, got {type(batch).__name__}")
    if len(batch) == 0:
        raise ValueError("batch must hold at least one sample, got none")
    chunk_size = as_int("samples_per_gpu", samples_per_gpu, 1)
    handlers: dict[Any, Any] = {
        DataContainer: functools.partial(_collate_containers, chunk_size=chunk_size),
        LayoutTensor: _collate_tagged,
        Batch: lambda batches, **_: Batch(
            itertools.chain(*batches), next(filter(None, map(letters_of, batches)), None)
        ),
        _DataElement: lambda elements, **_: list(elements),
        **torch_collate.default_collate_fn_map,
    }
    return torch_collate.collate(batch, collate_fn_map=handlers)


class _IsDataElement(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return kind_of(type(instance)) is ELEMENT


class _DataElement(metaclass=_IsDataElement):
    """Stands for mmengine's `BaseDataElement` in `isinstance`, so that workers need not import mmengine."""


def _collate_tagged(samples: Sequence[Any], **_: Any) -> LayoutTensor | Batch:
    batch = Batch(samples)
    if any(each.shape != samples[0].shape for each in samples):
        return batch
    return _tag_stacked(default_collate([each.data for each in samples]), batch.layout)


def _tag_stacked(stacked: Tensor, layout: str | None) -> Any:
    return stacked if layout is None else LayoutTensor(stacked, ("?" if "N" in layout else "N") + layout)


def _collate_containers(containers: Sequence[Any], chunk_size: int, **_: Any) -> DataContainer:
    first = containers[0]
    for at, each in enumerate(containers):
        if _mode(each) != _mode(first):
            raise ValueError(f"sample {at} must have a {_mode(first)} where sample 0 has, got {_mode(each)}")
    items = [each.data for each in containers]
    chunks = {start: items[start : start + chunk_size] for start in range(0, len(items), chunk_size)}
    if first.cpu_only or not first.stack:
        return with_data(first, list(chunks.values()))
    fills = [each.padding_value for each in containers]
    return with_data(
        first,
        [_pad_and_stack(chunk, fills[start:], first.pad_dims or 0, start) for start, chunk in chunks.items()],
    )


def _mode(value: Any) -> str:
    if not isinstance(value, DataContainer):
        return type(value).__name__
    return f"DataContainer(stack={value.stack}, cpu_only={value.cpu_only}, pad_dims={value.pad_dims})"


def _pad_and_stack(items: list[Any], fills: list[float], pad_dims: int, start: int) -> Any:
    """Stack samples that may differ in their last `pad_dims` axes. `start` is the number of the first."""
    tensors = [
        data_of(item, f"the data of sample {start + at}, to be stacked,") for at, item in enumerate(items)
    ]
    first = tensors[0]
    fixed = max(first.dim() - pad_dims, 0)
    for at, each in enumerate(tensors):
        if each.dim() != first.dim() or each.shape[:fixed] != first.shape[:fixed]:
            expected = ", ".join([*map(str, first.shape[:fixed]), *["any"] * (first.dim() - fixed)])
            raise ValueError(
                f"sample {start + at} must have shape ({expected}) to be stacked with sample {start} under "
                f"pad_dims={pad_dims}, got {tuple(each.shape)}"
            )
    layout = Batch(items).layout
    if all(each.shape == first.shape for each in tensors):
        return _tag_stacked(default_collate(tensors), layout)  # In a worker, straight into shared memory.
    shape = [max(sizes) for sizes in zip(*(each.shape for each in tensors), strict=True)]
    dtype = functools.reduce(torch.promote_types, (each.dtype for each in tensors))
    stacked = first.new_empty(len(tensors), *shape, dtype=dtype)
    for at, (each, fill) in enumerate(zip(tensors, fills, strict=False)):
        corner: tuple[Any, ...] = (at,)
        for size in each.shape:  # Each element is written once.
            stacked[(*corner, slice(size, None))] = fill
            corner += (slice(size),)
        stacked[corner] = each
    return _tag_stacked(stacked, layout)
