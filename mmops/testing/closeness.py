"""Comparing results."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mmops.layout._containers import Batch, LayoutTensor, letters_of

# Of each value, and of the largest one: sums of many terms carry the rounding of their largest.
# A half result may be off by one rounding. Coordinates are float32 even beside float64 features.
_TOLERANCES = {
    torch.float64: (1e-5, 1e-5),
    torch.float32: (1e-4, 1e-5),
    torch.float16: (2e-3, 1e-3),
    torch.bfloat16: (1.6e-2, 8e-3),
}


def assert_close(
    actual: Any,
    expected: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    check_layout: bool = True,
    **options: Any,
) -> None:
    """Compare tensors, tagged or not, or batches, lists, tuples and dicts of them, on any devices.

    The default tolerance follows the dtype of `actual` and the largest value expected; integers must be
    equal, and NaN equals NaN. Layouts must be equal too, unless `check_layout` is False; axes are never
    reordered. Other keywords go to `torch.testing.assert_close`.
    """
    if check_layout and letters_of(actual) != letters_of(expected):
        raise AssertionError(f"expected layout {letters_of(expected)!r}, got {letters_of(actual)!r}")
    actual, expected = _untagged(actual), _untagged(expected)
    if isinstance(expected, dict) and isinstance(actual, dict):
        if actual.keys() != expected.keys():
            raise AssertionError(f"expected the keys {list(expected)}, got {list(actual)}")
        actual, expected = [actual[key] for key in expected], list(expected.values())
    if isinstance(expected, tuple | list) and isinstance(actual, tuple | list):
        if len(actual) != len(expected):
            raise AssertionError(f"expected {len(expected)} values, got {len(actual)}")
        for got, want in zip(actual, expected, strict=True):
            assert_close(got, want, rtol=rtol, atol=atol, check_layout=check_layout, **options)
        return
    relative = absolute = 0.0
    if isinstance(actual, Tensor) and isinstance(expected, Tensor):
        actual, expected = actual.detach().cpu(), expected.detach().cpu()
        if actual.dtype in _TOLERANCES and expected.numel():
            relative, of_largest = _TOLERANCES[actual.dtype]
            absolute = of_largest * expected.nan_to_num(0, 0, 0).abs().max().item()
            absolute += torch.finfo(actual.dtype).smallest_normal * torch.finfo(actual.dtype).eps
    rtol, atol = relative if rtol is None else rtol, absolute if atol is None else atol
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, **{"equal_nan": True, **options})


def _untagged(value: Any) -> Any:
    if isinstance(value, Batch):
        return [_untagged(sample) for sample in value]
    return value.data if isinstance(value, LayoutTensor) else value
