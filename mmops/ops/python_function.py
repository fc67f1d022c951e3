"""Running a user's function on each sample, without losing layouts."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from mmops.layout._containers import Batch, LayoutTensor, Tagged, as_tensor, data_of, letters_of, tag
from mmops.layout._letters import as_letters, check_rank

__all__ = ["python_function"]

Layouts = list[str | None]


def python_function(
    fn: Callable[..., Any], *inputs: Any, output_layouts: str | Sequence[str | None] | None = None
) -> Any:
    """Call `fn` on the data of each sample, and tag what it returns.

    Args:
        fn: Takes one plain tensor for each input. It returns a tensor, a NumPy array or a number; a tuple
            of them; or None.
        inputs: `LayoutTensor`s, tensors, NumPy arrays, or `Batch`es of one length. Beside a `Batch`, any
            other input goes to every call.
        output_layouts: One layout for each output. Where it is None, an output keeps a layout that `fn`
            gave it, or else has that of the first input if their ranks are the same.

    Returns:
        The output, or a tuple of them if `fn` returns one. Each is a `Batch` if any input is.
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, got {type(fn).__name__}")
    if not inputs:
        raise ValueError("python_function must be given at least 1 input, got 0")
    for at, each in enumerate(inputs):
        if not isinstance(each, (Tagged, Tensor, np.ndarray)):
            raise TypeError(f"input {at} must be a tensor, an array or a Batch, got {type(each).__name__}")
    _check_input_count(fn, inputs)
    stated = _as_layouts(output_layouts)
    lengths = [len(each) for each in inputs if isinstance(each, Batch)]
    if not lengths:
        return _call(fn, inputs, stated)
    if len(set(lengths)) > 1:
        raise ValueError(f"the batches must have one number of samples, got {lengths}")
    if lengths[0] == 0:  # `fn` never runs, so only `output_layouts` tells how many outputs it has.
        empty = [Batch([], letters_of(inputs[0]) if each is None else each) for each in stated or [None]]
        return empty[0] if len(empty) == 1 else tuple(empty)
    return _as_batches(
        [
            _call(fn, [each[at] if isinstance(each, Batch) else each for each in inputs], stated)
            for at in range(lengths[0])
        ]
    )


def _check_input_count(fn: Callable[..., Any], inputs: Sequence[Any]) -> None:
    try:
        signature = inspect.signature(fn, follow_wrapped=False)
    except (TypeError, ValueError):  # A built-in may have none, and then speaks for itself.
        return
    try:
        signature.bind(*inputs)
    except TypeError as error:
        raise TypeError(f"the number of inputs must suit fn{signature}, got {len(inputs)}: {error}") from None


def _as_layouts(layouts: Any) -> Layouts | None:
    if layouts is None:
        return None
    listed = layouts if isinstance(layouts, (list, tuple)) else [layouts]
    return [None if each is None else as_letters(each, "output_layouts") for each in listed]


def _call(fn: Callable[..., Any], inputs: Sequence[Any], stated: Layouts | None) -> Any:
    returned = fn(*[each.data if isinstance(each, LayoutTensor) else each for each in inputs])
    outputs = _outputs(returned)
    if stated is not None and len(stated) != len(outputs):
        raise ValueError(
            f"output_layouts must have one layout for each of the {len(outputs)} outputs of fn, "
            f"got {len(stated)}: {stated}"
        )
    results = [
        _tagged(f"output {at} of fn", output, stated[at] if stated else None, letters_of(inputs[0]))
        for at, output in enumerate(outputs)
    ]
    return tuple(results) if isinstance(returned, (tuple, list)) else results[0] if results else None


def _outputs(returned: Any) -> Sequence[Any]:
    return returned if isinstance(returned, (tuple, list)) else [] if returned is None else [returned]


def _tagged(name: str, output: Any, letters: str | None, inherited: str | None) -> Any:
    if isinstance(output, (int, float, np.generic)):
        output = as_tensor(name, np.asarray(output))
    data = data_of(output, name)
    if letters is None:
        letters = letters_of(output)
    if letters is None and inherited is not None and len(inherited) == data.dim():
        letters = inherited
    if letters is None:
        return output
    check_rank(letters, data.shape, f"the layout of {name}")
    return tag(data, letters)


def _as_batches(results: Sequence[Any]) -> Any:
    rows = [_outputs(each) for each in results]
    for at, row in enumerate(rows):
        if len(row) != len(rows[0]):
            raise ValueError(
                f"fn must return {len(rows[0])} outputs as for sample 0, got {len(row)} for sample {at}"
            )
    batches = tuple([Batch(column) for column in zip(*rows, strict=True)])
    return batches if isinstance(results[0], tuple) else batches[0] if batches else None
