"""Containers for layers that take a `SparseConvTensor`."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from mmops._versions import is_known
from mmops.ops.sparse_structure import SparseConvTensor

__all__ = ["RemoveGrid", "SparseModule", "SparseSequential", "ToDense"]


class SparseModule(nn.Module):
    """The base of layers that `SparseSequential` hands the whole `SparseConvTensor`."""

    def _with_batch_norm(self, norm: nn.BatchNorm1d) -> SparseModule | None:
        """Return one layer that does what this and then `norm` do in evaluation, if there is one."""
        return None


def check_input(layer: nn.Module, input: object, axes: int) -> None:
    """Require a `SparseConvTensor` of so many axes."""
    name = type(layer).__name__
    if not isinstance(input, SparseConvTensor):
        raise TypeError(f"{name} takes a SparseConvTensor, got {type(input).__name__}")
    if len(input.spatial_shape) != axes:
        raise ValueError(f"{name} takes a grid of {axes} axes, got spatial_shape {input.spatial_shape}")
    input.check_shapes()


class SparseSequential(SparseModule):
    """Layers in a row. A `SparseModule` gets the `SparseConvTensor`, and any other its features.

    Takes layers, one `OrderedDict` of them, or layers by name; keys are those of `nn.Sequential`. Where
    there are no sites, other layers run only if they have parameters, whose gradients are then zeros.

    Attributes:
        sparity_dict: By each sparse layer's name, the active share of its last input in eager mode.
    """

    def __init__(self, *args: Any, **kwargs: nn.Module) -> None:
        super().__init__()
        self.sparity_dict: dict[str, float] = {}
        is_named = len(args) == 1 and isinstance(args[0], dict)
        for name, module in [*(args[0].items() if is_named else enumerate(args)), *kwargs.items()]:
            if str(name) in self._modules:
                raise ValueError(f"there is already a layer named {name!r}")
            self.add_module(str(name), module)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"sparity_dict": {}, **state})  # mmcv pickles it under another name.

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._modules.values())

    def __getitem__(self, idx: int | slice) -> Any:
        if isinstance(idx, slice):
            return SparseSequential(OrderedDict(list(self._modules.items())[idx]))
        if not -len(self) <= idx < len(self):
            raise IndexError(f"index {idx} is out of range for {len(self)} layers")
        return list(self)[idx]

    def add(self, module: nn.Module, name: str | None = None) -> None:
        """Append a layer, by default under its number."""
        if name is None:
            name = str(len(self))
            if name in self._modules:
                raise KeyError(f"there is already a layer named {name!r}")
        self.add_module(name, module)

    def forward(self, input: Any) -> Any:
        is_eager = not torch.compiler.is_compiling()
        for name, module in self._modules.items():
            assert module is not None
            if not isinstance(input, SparseConvTensor):
                input = module(input)
            elif isinstance(module, SparseModule):
                if is_eager:
                    self.sparity_dict[name] = input.sparity
                input = module(input)
            elif not is_eager or len(input.indices) or any(True for _ in module.parameters()):
                if not is_eager and isinstance(module, (nn.BatchNorm1d, nn.SyncBatchNorm)):
                    _promise_rows(input.features, 2 if module.training else 1)
                input = input.replace_feature(module(input.features))
        return input

    def fused(self) -> SparseSequential:
        """Return a copy for inference, with each `BatchNorm1d` folded into the convolution before it."""
        layers: list[nn.Module] = []
        for module in self:
            last, folded = layers[-1] if layers else None, None
            if isinstance(last, SparseModule) and isinstance(module, nn.BatchNorm1d):
                folded = last._with_batch_norm(module)
            if folded is not None:
                layers[-1] = folded
            else:
                layers.append(copy.deepcopy(module))
        fused = SparseSequential(*layers)
        fused.training = self.training
        return fused


def _promise_rows(features: Tensor, least: int) -> None:
    """Torch's batch norm branches on its rows. Where their number depends on data, the graph asserts it."""
    if not is_known(features.shape[0] < least):
        torch._check(features.shape[0] >= least)


class ToDense(SparseModule):
    """`SparseConvTensor.dense` as a layer."""

    def forward(self, x: SparseConvTensor) -> Tensor:
        return x.dense()


class RemoveGrid(SparseModule):
    """Drop the tensor's `grid`."""

    def forward(self, x: SparseConvTensor) -> SparseConvTensor:
        x = x.replace_feature(x.features)
        x.grid = None
        return x
