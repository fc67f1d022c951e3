"""Marking data that is not to be batched as a plain tensor."""

from __future__ import annotations

import copy
from typing import Any

from torch import Tensor
from torch.utils.data._utils.pin_memory import pin_memory

from mmops.ops._checks import as_bool, as_int


class DataContainer:
    """Tells `collate` and `scatter` how to treat one item of a sample.

    After `collate`, `data` is a list with one chunk for each device. `scatter` hands each replica its
    chunk, without the container.

    Args:
        data: The item.
        stack: Pad the samples of a chunk to one size and stack them. If False, a chunk is a list.
        padding_value: What to pad with, at the end of each padded axis.
        cpu_only: Never move the data to a device. A chunk is then a list, whatever `stack` says.
        pad_dims: How many of the last axes may differ between samples; None for none.
    """

    def __init__(
        self,
        data: Any,
        stack: bool = False,
        padding_value: float = 0,
        cpu_only: bool = False,
        pad_dims: int | None = 2,
    ) -> None:
        self._data = data
        self._stack = as_bool("stack", stack)
        self._padding_value = padding_value
        self._cpu_only = as_bool("cpu_only", cpu_only)
        self._pad_dims = None if pad_dims is None else as_int("pad_dims", pad_dims, 0)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.data!r})"

    def __len__(self) -> int:
        return len(self.data)

    @property
    def data(self) -> Any:
        return self._data

    @property
    def datatype(self) -> Any:
        return self.data.type() if isinstance(self.data, Tensor) else type(self.data)

    @property
    def stack(self) -> bool:
        return self._stack

    @property
    def padding_value(self) -> float:
        return self._padding_value

    @property
    def cpu_only(self) -> bool:
        return self._cpu_only

    @property
    def pad_dims(self) -> int | None:
        return self._pad_dims

    def size(self, *args: Any, **kwargs: Any) -> Any:
        return self.data.size(*args, **kwargs)

    def dim(self) -> int:
        return self.data.dim()

    def pin_memory(self) -> DataContainer:
        """Return it with its tensors in pinned memory. A `DataLoader` with `pin_memory` calls this."""
        return self if self.cpu_only else with_data(self, pin_memory(self.data))


def with_data(container: DataContainer, data: Any) -> DataContainer:
    """Return a container of the same type and options that holds `data`."""
    clone = copy.copy(container)
    clone._data = data
    return clone
