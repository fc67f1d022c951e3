"""The one place where layouts come off a call's arguments and go onto its results.

Checks and kernels in between see plain tensors with their axes in the stated order, as views.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.fx import Proxy

from mmops._core.op import Function, Op
from mmops.layout._containers import Batch, LayoutTensor, Tagged, data_of, letters_of
from mmops.layout._letters import UNKNOWN, axes_by_name, inverse, permuted

# At the end of a stated layout, any further axes. Alone, any layout: the function then gets the argument
# still tagged, to find its axes by name, and is called once for each sample of a `Batch`.
ANY = "..."
# For a Module whose options decide the layout, a function of the Module.
Stated = str | Callable[[Any], str]
_NOT_PLAIN = (Tagged, Proxy)


def takes_layouts(returns: Stated, **inputs: Stated) -> Callable[[Function], Function]:
    """Let a function or a Module's `forward` that is no op's own take tagged tensors.

    Args:
        returns: The result's layout. It comes back in the axis order of the first of `inputs`.
        inputs: The layout in which the function reads each of these parameters.
    """
    return lambda function: with_layouts(function, inputs, [(returns, next(iter(inputs)))])


def with_layouts_of(op: Op, function: Function) -> Function:
    """Let an op's function take tagged tensors, by the layouts that the op states."""
    if not op.tensors:
        return function
    first = op.tensors[0].name
    outputs = [(each.layout, each.like if isinstance(each.like, str) else first) for each in op.outputs]
    return with_layouts(function, {each.name: each.layout for each in op.tensors}, outputs)


def with_layouts(
    function: Function, inputs: Mapping[str, Stated], outputs: Sequence[tuple[Stated, str]]
) -> Function:
    """Wrap `function`. Each of `outputs` is a layout, and the input whose axis order it follows."""
    names = list(inspect.signature(function).parameters)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        for each in (*args, *kwargs.values()) if kwargs else args:
            if type(each) is not Tensor and isinstance(each, _NOT_PLAIN):
                if isinstance(each, Proxy):
                    return _record(each, wrapper, function, args, kwargs)
                return _call_tagged(function, names, inputs, outputs, args, kwargs)
        return function(*args, **kwargs)

    # `torch.compile` counts recompilations by code object, so each function needs its own.
    wrapper.__code__ = wrapper.__code__.replace(co_name=function.__qualname__.replace(".", "_"))
    return cast(Function, functools.wraps(function)(wrapper))


def _record(
    proxy: Proxy,
    wrapper: Callable[..., Any],
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """For `torch.fx`, a function is one node, and a Module's `forward` is traced through."""
    if args and isinstance(args[0], torch.nn.Module):
        return function(*args, **kwargs)
    return proxy.tracer.create_proxy("call_function", wrapper, args, kwargs)


def _call_tagged(
    function: Callable[..., Any],
    names: Sequence[str],
    stated_inputs: Mapping[str, Stated],
    stated_outputs: Sequence[tuple[Stated, str]],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    inputs = {name: each if isinstance(each, str) else each(args[0]) for name, each in stated_inputs.items()}
    outputs = [(each if isinstance(each, str) else each(args[0]), like) for each, like in stated_outputs]
    named = [*zip(names[: len(args)], args[: len(names)], strict=True), *kwargs.items()]
    given = dict(named)
    positional = len(named) - len(kwargs)

    def call(values: Sequence[Any]) -> Any:
        keywords = dict(zip(kwargs, values[positional:], strict=True))
        return function(*values[:positional], *args[positional:], **keywords)

    def call_each(name: str, batch: Batch) -> list[Any]:
        columns = [for_each_sample(key, batch if key == name else value, len(batch)) for key, value in named]
        return [call(row) for row in zip(*columns, strict=True)]

    for name, value in named:
        if inputs.get(name) == ANY and isinstance(value, Tagged):
            letters = letters_of(value) or ""
            if isinstance(value, Batch):
                return Batch(call_each(name, value), letters_of(value))
            # Collated samples that happen to have one size come stacked, and must take the same options.
            if "N" in letters and any(_is_several(option) for _, option in named):
                axis = letters.index("N")
                samples = call_each(name, Batch(data_of(value).unbind(axis), letters.replace("N", "")))
                return (
                    LayoutTensor(torch.stack([data_of(each) for each in samples], axis), letters)
                    if samples
                    else value
                )

    result = call([_untag(name, value, inputs.get(name, "")) for name, value in named])
    several = isinstance(result, (tuple, list))
    results = list(result) if several else [result]
    for at, each in enumerate(results):
        if isinstance(each, Tensor):
            stated, like = outputs[at] if len(outputs) == len(results) else ("", "")
            results[at] = _tag(each, stated, inputs.get(like, ""), given.get(like))
    return type(result)(results) if several else results[0]


def _is_several(value: Any) -> bool:
    return isinstance(value, (list, tuple, Batch)) or (
        isinstance(value, (Tensor, np.ndarray)) and value.ndim > 0
    )


def for_each_sample(name: str, value: Any, count: int) -> list[Any]:
    """Return `count` values: those of a sequence, or one value repeated."""
    if not _is_several(value):
        return [value] * count
    if len(value) != count:
        raise ValueError(
            f"{name} must be one value, or one for each of the {count} samples, got {len(value)}"
        )
    return value.tolist() if isinstance(value, (Tensor, np.ndarray)) else list(value)


def at_rank(stated: str, rank: int) -> str:
    """Return a stated layout with any final `...` spelt out."""
    return stated.removesuffix(ANY).ljust(rank, UNKNOWN) if stated.endswith(ANY) else stated


def _untag(name: str, value: Any, stated: str) -> Any:
    if not isinstance(value, LayoutTensor) or stated == ANY:
        return value
    axes = _stated_order(name, value, stated)
    return value.data if axes == sorted(axes) else value.data.permute(axes)


def _stated_order(name: str, value: LayoutTensor, stated: str) -> list[int]:
    """Return the permutation that puts a tagged argument's axes in the stated order."""
    letters = letters_of(value) or ""
    wanted, as_it_is = at_rank(stated, len(letters)), list(range(len(letters)))
    missing = [letter for letter in wanted if letter != UNKNOWN and letter not in letters]
    if len(wanted) == len(letters):
        if not missing:
            return axes_by_name(letters, wanted)
        # An axis with no name is taken by its place, as in a plain tensor, if no name contradicts that.
        if all(
            own in (UNKNOWN, letter) or (letter == UNKNOWN and own not in wanted)
            for own, letter in zip(letters, wanted, strict=True)
        ):
            return as_it_is
    elif not wanted.replace(UNKNOWN, "") or data_of(value).numel() == 0:
        return as_it_is  # The function's own check of the shape decides.
    lack = f", which has no {' or '.join(missing)}" if missing else ""
    raise ValueError(f"{name} must have the axes {stated!r} in any order, got layout {letters!r}{lack}")


def _tag(result: Tensor, stated: str, model_stated: str, model: Any) -> LayoutTensor:
    """Name a result's axes, and put those that it shares with the argument `model` in the same order."""
    letters = at_rank(stated, result.dim())
    if len(letters) != result.dim():  # An option, such as a reduction, took the stated axes away.
        return LayoutTensor(result, UNKNOWN * result.dim())
    own = letters_of(model)
    if own is None:
        return LayoutTensor(result, letters)
    if stated == model_stated and len(own) == len(letters):
        axes = inverse(_stated_order("", model, stated))
        letters = own if stated.endswith(ANY) else permuted(letters, axes)
    else:
        shared = [letter for letter in own if letter != UNKNOWN and letter in letters]
        places = sorted([letters.index(letter) for letter in shared])
        axes = [letters.index(shared[places.index(at)]) if at in places else at for at in range(len(letters))]
        if shared and shared[-1] == own[-1]:  # Channels that came last stay last.
            axes.append(axes.pop(places[-1]))
        letters = permuted(letters, axes)
    return LayoutTensor(result if axes == sorted(axes) else result.permute(axes), letters)
