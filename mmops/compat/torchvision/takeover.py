"""Putting `kernels` in the place of torchvision's own.

They go below autograd and autocast in torch's dispatcher, so scripted and compiled models reach them too.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from types import ModuleType

import torch
from torch import Tensor

from mmops import _versions
from mmops.compat.torchvision import kernels

# torchvision gained this op later than the others.
_OPTIONAL = {"box_iou_rotated"}
_installed = contextlib.ExitStack()


def for_good(ops: ModuleType) -> None:
    _installed.enter_context(taken_over(ops))


@contextlib.contextmanager
def taken_over(ops: ModuleType) -> Iterator[None]:
    """Serve `torchvision.ops` within a block. If it is not as expected, raise and change nothing."""
    served = {
        name: kernel
        for name, kernel in kernels.BY_OP.items()
        if name not in _OPTIONAL or hasattr(torch.ops.torchvision, name)
    }
    for name, kernel in served.items():
        schema = getattr(torch.ops.torchvision, name).default._schema
        _check_arguments(name, [each.name for each in schema.arguments], kernel)
    boxes = ops.boxes
    by_class = boxes._batched_nms_vanilla
    _check_arguments("batched_nms", list(inspect.signature(by_class).parameters), kernels.batched_nms)

    library = torch.library.Library("torchvision", "IMPL")
    try:
        for name, kernel in served.items():
            _versions.put_before_cpu_kernel(library, getattr(torch.ops.torchvision, name).default, kernel)
        boxes._batched_nms_vanilla = _all_classes_at_once(by_class)
        yield
    finally:
        boxes._batched_nms_vanilla = by_class
        del library  # Its registrations go with it.


def _check_arguments(name: str, found: list[str], kernel: Callable[..., object]) -> None:
    if found != (expected := list(inspect.signature(kernel).parameters)):
        raise TypeError(f"{name} should take {', '.join(expected)}, but takes {', '.join(found)}")


def _all_classes_at_once(by_class: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`batched_nms` is no op: many boxes go to a Python loop over the classes. Graphs keep that loop."""

    @functools.wraps(by_class, updated=())
    def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
        is_eager = not torch.compiler.is_compiling() and not torch.jit.is_tracing()
        kept = kernels.batched_nms(boxes, scores, idxs, iou_threshold) if is_eager else None
        return by_class(boxes, scores, idxs, iou_threshold) if kept is None else kept

    batched_nms.__prepare_scriptable__ = lambda: by_class  # type: ignore[attr-defined]
    return batched_nms
