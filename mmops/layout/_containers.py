"""Tensors that know their layout, alone and in batches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmops import _versions
from mmops._core import torch_private
from mmops.layout._letters import Layout, as_letters, check_rank


def as_tensor(name: str, value: Any) -> Tensor:
    """Return a tensor as it is, and a NumPy array as a tensor that shares its memory if torch can."""
    if isinstance(value, Tensor):
        return value
    if not isinstance(value, np.ndarray):
        raise TypeError(f"{name} must be a tensor or a NumPy array, got {type(value).__name__}")
    if not (value.flags.writeable and value.dtype.isnative and min(value.strides, default=0) >= 0):
        value = value.astype(value.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(value)


class Tagged:
    """What has a layout. One `isinstance` of this is all that a plain argument pays."""

    _letters: str | None


class LayoutTensor(Tagged):
    """A tensor and the names of its axes.

    It is no `Tensor`, so that no torch function can move an axis and leave the names behind.

    Args:
        data: A tensor, which is not copied, or a NumPy array.
        layout: A letter for each axis, such as "HWC".
    """

    def __init__(self, data: Tensor | np.ndarray, layout: str) -> None:
        self._data = as_tensor("data", data)
        self._letters: str = as_letters(layout)
        check_rank(self._letters, self._data.shape)

    @property
    def data(self) -> Tensor:
        return self._data

    @property
    def layout(self) -> Layout:
        return _as_layout(self._letters)

    @property
    def shape(self) -> torch.Size:
        return self._data.shape

    @property
    def dtype(self) -> torch.dtype:
        return self._data.dtype

    @property
    def device(self) -> torch.device:
        return self._data.device

    def to(self, *args: Any, **kwargs: Any) -> LayoutTensor:
        """Apply `Tensor.to` to the data."""
        return with_data(self, self._data.to(*args, **kwargs))

    def pin_memory(self) -> LayoutTensor:
        """Pin the data. `DataLoader(pin_memory=True)` calls this."""
        return with_data(self, self._data.pin_memory())

    def __repr__(self) -> str:
        return f"LayoutTensor({self._data!r}, {self._letters!r})"


class Batch(Tagged):
    """Samples that have one rank and layout, and may differ in size. It is indexed like a tuple.

    Args:
        samples: Tensors, NumPy arrays or `LayoutTensor`s.
        layout: The layout of one sample. By default that of the samples, which must agree.
    """

    def __init__(
        self, samples: Iterable[Tensor | np.ndarray | LayoutTensor], layout: str | None = None
    ) -> None:
        if not isinstance(samples, Iterable):
            raise TypeError(f"samples must be a list of tensors, got {type(samples).__name__}")
        given = list(samples)
        self._tensors = tuple([data_of(each, f"sample {at}") for at, each in enumerate(given)])
        self._letters = as_letters(layout) if layout is not None else letters_of(given[0]) if given else None
        for at, tensor in enumerate(self._tensors):
            own = letters_of(given[at])
            if own != self._letters and (own is not None or layout is None):
                model = "sample 0" if layout is None else "the batch"
                raise ValueError(
                    f"the samples' layouts must agree: {model} has {self._letters!r}, sample {at} has {own!r}"
                )
            if self._letters is not None:
                check_rank(self._letters, tensor.shape, f"the layout of sample {at}")
            elif tensor.dim() != self._tensors[0].dim():
                raise ValueError(
                    f"sample {at} must have {self._tensors[0].dim()} dimensions like sample 0, "
                    f"got shape {tuple(tensor.shape)}"
                )

    @property
    def layout(self) -> Layout | None:
        """The layout of each sample; None if neither the batch nor its samples were given one."""
        return None if self._letters is None else _as_layout(self._letters)

    @property
    def samples(self) -> tuple[Any, ...]:
        """The samples: `LayoutTensor`s if there is a layout, else tensors."""
        return tuple([tag(tensor, self._letters) for tensor in self._tensors])

    def to(self, *args: Any, **kwargs: Any) -> Batch:
        """Apply `Tensor.to` to each sample."""
        return Batch([tensor.to(*args, **kwargs) for tensor in self._tensors], self._letters)

    def pin_memory(self) -> Batch:
        """Pin each sample. `DataLoader(pin_memory=True)` calls this."""
        return Batch([tensor.pin_memory() for tensor in self._tensors], self._letters)

    def __len__(self) -> int:
        return len(self._tensors)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.samples)

    def __getitem__(self, at: int | slice) -> Any:
        if isinstance(at, slice):
            return Batch(self._tensors[at], self._letters)
        return tag(self._tensors[at], self._letters)

    def __repr__(self) -> str:
        return f"Batch(shapes={[tuple(tensor.shape) for tensor in self._tensors]}, layout={self._letters!r})"


def _as_layout(letters: str) -> Any:
    # `torch.compile` can't build a subclass of `str`, so compiled code gets the equal string.
    return letters if torch.compiler.is_dynamo_compiling() else Layout(letters)


def letters_of(value: Any) -> str | None:
    """Return the layout of a `LayoutTensor` or `Batch` as a plain string, and None for anything else."""
    return value._letters if isinstance(value, Tagged) else None


def data_of(value: Any, name: str = "x") -> Tensor:
    return value._data if isinstance(value, LayoutTensor) else as_tensor(name, value)


def tag(data: Tensor, letters: str | None) -> Any:
    return data if letters is None else LayoutTensor(data, letters)


def with_data(model: Any, data: Tensor) -> Any:
    """Return `data` with the layout of `model`, if that has one; `model` itself, if it holds `data`."""
    return model if isinstance(model, LayoutTensor) and model._data is data else tag(data, letters_of(model))


def _register_container(kind: type, field: str) -> None:
    """Let `torch.export` and `tree_map` see the tensors inside."""
    single = kind is LayoutTensor

    def flatten(value: Any) -> tuple[list[Any], str | None]:
        return [value._data] if single else list(value._tensors), value._letters

    def unflatten(leaves: Iterable[Any], letters: str | None) -> Any:
        # Unchecked, since torch puts stand-ins in place of the tensors.
        value: Any = object.__new__(kind)
        setattr(value, field, next(iter(leaves)) if single else tuple(leaves))
        value._letters = letters
        return value

    kind.__module__ = "mmops.layout"  # Pickles name the public module, which will not move.
    torch_private.register_container(kind, flatten, unflatten, field if single else None)
    _versions.register_container_with_fx(kind, flatten)


_register_container(LayoutTensor, "_data")
_register_container(Batch, "_tensors")
Layout.__module__ = "mmops.layout"
torch.serialization.add_safe_globals([Layout, LayoutTensor, Batch])
