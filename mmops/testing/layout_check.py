"""The conformance check that no op loses a layout."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any

from torch import Tensor

from mmops._core.op import Op
from mmops._core.select import use_backend
from mmops.layout._containers import LayoutTensor, Tagged, tag
from mmops.layout._convert import convert
from mmops.layout._functions import ANY, at_rank
from mmops.layout._letters import UNKNOWN
from mmops.testing.calls import leaves_of, tensors_in
from mmops.testing.closeness import assert_close
from mmops.testing.sample import Sample

if TYPE_CHECKING:
    from mmops.testing.checks import Subject


def layouts(subject: Subject) -> None:
    """Tagged input, in any axis order, gives the same numbers in results that are all tagged."""
    op = subject.op
    signature = inspect.signature(op.public)
    for spec in op.tensors:
        if spec.layout.strip(UNKNOWN) and spec.name not in signature.parameters:
            raise AssertionError(f"the tensor {spec.name!r} has a layout, but is no parameter of {op.name}")

    def check(sample: Sample) -> None:
        arguments = signature.bind(*sample.args, **sample.kwargs).arguments
        if sample.host_raises or any(isinstance(each, Tagged) for each in arguments.values()):
            return
        with use_backend(subject.backend):
            plain = tensors_in(op.public(*sample.args, **sample.kwargs))
            in_order = _results(op.public(**_tagged(op, arguments, rotate=False)))
            rotated = _results(op.public(**_tagged(op, arguments, rotate=True)))
        assert_close(in_order, plain, check_layout=False)
        restored = [convert(each, layout=model.layout) for each, model in zip(rotated, in_order, strict=True)]
        assert_close(restored, in_order)
        if sample.name == typical and len(in_order) == len(op.outputs):
            _check_stated(op, in_order)

    typical = next(iter(subject.samples()))
    subject.for_samples(check, limit=2)


def _tagged(op: Op, arguments: dict[str, Any], rotate: bool) -> dict[str, Any]:
    """Tag each tensor as the op states. `rotate` swaps round its named axes, which makes NCHW into CHWN."""
    stated = {spec.name: spec.layout for spec in op.tensors}
    tagged = dict(arguments)
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            continue
        letters = at_rank(stated.get(name, ANY), value.dim())
        if stated.get(name) == ANY:
            letters = "DHWC"[-value.dim() :] if value.dim() > 2 else "HW"  # What a plain image is taken for.
        elif len(letters) != value.dim():
            letters = UNKNOWN * value.dim()
        axes = list(range(value.dim()))
        named = [axis for axis in axes if letters[axis] != UNKNOWN]
        for place, axis in zip(named, named[1:] + named[:1] if rotate else named, strict=True):
            axes[place] = axis
        tagged[name] = tag(value.permute(axes).contiguous(), "".join(letters[axis] for axis in axes))
    return tagged


def _results(returned: Any) -> list[LayoutTensor]:
    results = leaves_of(returned)
    for at, result in enumerate(results):
        if not isinstance(result, LayoutTensor):
            raise AssertionError(f"result {at} has no layout: it is a {type(result).__name__}")
        if len(result.layout) != result.data.dim():
            raise AssertionError(f"result {at} has layout {result.layout!r} and shape {tuple(result.shape)}")
    return results


def _check_stated(op: Op, results: list[LayoutTensor]) -> None:
    """Catch a layout stated at the wrong rank, for which a result gets only `?`."""
    for output, result in zip(op.outputs, results, strict=True):
        is_named = output.layout.strip(UNKNOWN) and not output.layout.endswith(ANY)
        if is_named and result.data.dim() and result.layout != output.layout:
            raise AssertionError(f"the op states layout {output.layout!r}, got shape {tuple(result.shape)}")
