"""The public `convert`: the dispatcher's conversion, with layouts and checks."""

from __future__ import annotations

from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from mmops._core.op import dtype_name
from mmops._core.run import convert_tensor
from mmops._core.torch_private import assert_in_graph
from mmops.layout._containers import Batch, LayoutTensor, data_of, letters_of, tag
from mmops.layout._letters import as_axes, as_letters, check_rank, inverse

Convertible = TypeVar("Convertible", Tensor, LayoutTensor, Batch)
_RANK_OF_FORMAT = {torch.channels_last: 4, torch.channels_last_3d: 5}


def convert(
    x: Convertible,
    dtype: torch.dtype | None = None,
    layout: str | None = None,
    memory_format: torch.memory_format | None = None,
    device: torch.device | str | int | None = None,
) -> Convertible:
    """Change what is named, in the order that moves the fewest bytes. It is differentiable.

    Args:
        x: A tensor, a `LayoutTensor` or a `Batch`.
        dtype: An integer that this dtype can't hold exactly raises, as does a float outside the range of
            an integer dtype.
        layout: The letters of `x` in a new order. The data is permuted to it, and made contiguous unless
            `memory_format` is given; `torch.preserve_format` gives a view.
        memory_format: Changes strides only. `channels_last` puts the axis named C innermost, or axis 1
            where none is.
        device: Where the result is to be.

    Returns:
        The same kind of object; `x` itself if nothing differs.
    """
    if not isinstance(x, (Tensor, LayoutTensor, Batch)):
        raise TypeError(f"x must be a tensor, a LayoutTensor or a Batch, got {type(x).__name__}")
    if dtype is not None and not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype such as torch.float16, got {dtype!r}")
    if memory_format is not None and not isinstance(memory_format, torch.memory_format):
        raise TypeError(f"memory_format must be one such as torch.channels_last, got {memory_format!r}")
    wanted = letters_of(x) if layout is None else as_letters(layout)
    target = None if device is None else torch.device(device)
    samples = x.samples if isinstance(x, Batch) else (x,)
    converted = [_convert_sample(each, dtype, wanted, memory_format, target) for each in samples]
    if wanted == letters_of(x) and all(
        new is data_of(old) for new, old in zip(converted, samples, strict=True)
    ):
        return x
    return cast(Any, Batch(converted, wanted) if isinstance(x, Batch) else tag(converted[0], wanted))


def _convert_sample(
    x: Tensor | LayoutTensor,
    dtype: torch.dtype | None,
    wanted: str | None,
    memory_format: torch.memory_format | None,
    device: torch.device | None,
) -> Tensor:
    data, letters = data_of(x), letters_of(x)
    if wanted is not None and wanted != letters:
        check_rank(wanted, data.shape)
        if letters is None:
            raise ValueError(
                f"x must have a layout to be converted to {wanted!r}, got a plain tensor of shape "
                f"{tuple(data.shape)}: name its axes with LayoutTensor(x, layout)"
            )
        data = data.permute(as_axes(wanted, letters, "layout"))
        memory_format = memory_format or torch.contiguous_format
    if dtype is not None and dtype != data.dtype:
        _check_survives(data, dtype)
    if memory_format not in _RANK_OF_FORMAT:
        return convert_tensor(
            data, dtype, None if memory_format == torch.preserve_format else memory_format, device
        )

    rank = _RANK_OF_FORMAT[memory_format]
    if data.dim() != rank:
        raise ValueError(f"x must have {rank} dimensions for {memory_format}, got shape {tuple(data.shape)}")
    channels = wanted.index("C") if wanted and "C" in wanted else 1
    axes = [axis for axis in range(rank) if axis != channels]
    axes.insert(1, channels)  # Torch's formats take axis 1 for the channels.
    view = data.permute(axes)
    result = convert_tensor(view, dtype, memory_format, device)
    return data if result is view else result.permute(inverse(axes))


def _check_survives(data: Tensor, dtype: torch.dtype) -> None:
    lost = _lost_values(data, dtype)
    if lost is None or data.is_meta:
        return
    if torch.compiler.is_compiling() and assert_in_graph is not None:
        assert_in_graph(~lost.any(), f"x has a value that does not fit {dtype_name(dtype)}")
    elif lost.any():
        at = tuple(lost.nonzero()[0].tolist())
        raise ValueError(
            f"every value of x must survive the cast from {dtype_name(data.dtype)} to {dtype_name(dtype)}, "
            f"got {data[at].item()} at index {at}"
        )


def _lost_values(data: Tensor, dtype: torch.dtype) -> Tensor | None:
    """Mark the values that the cast would spoil. None if the dtypes alone show that there are none."""
    if data.dtype == torch.bool or data.is_complex():
        return None
    if data.is_floating_point():
        if dtype.is_floating_point or dtype.is_complex or dtype == torch.bool:
            return None
        low, high = _exact_range(dtype)
        whole = data.detach().to(torch.promote_types(data.dtype, torch.float32)).trunc()
        return ~((whole >= float(low)) & (whole < float(high + 1)))  # Powers of two, so both are exact.
    (low, high), (own_low, own_high) = _exact_range(dtype), _exact_range(data.dtype)
    if low <= own_low and own_high <= high:
        return None
    there = data.to(dtype.to_real() if dtype.is_complex else dtype)
    # The way back hides a change of sign, which the comparison as floats shows.
    return (there.to(data.dtype) != data) | (there.float() != data.float())


def _exact_range(dtype: torch.dtype) -> tuple[int, int]:
    """Return the bounds between which `dtype` holds every integer."""
    if dtype == torch.bool:
        return 0, 1
    if dtype.is_floating_point or dtype.is_complex:
        bound = int(2 / torch.finfo(dtype).eps)
        return -bound, bound
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max
