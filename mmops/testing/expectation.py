"""What a sample should give, worked out with none of the dispatcher's conversion and autograd."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from mmops._core.op import Args, Op, answered_by
from mmops._core.registry import REFERENCE, Kernel, get_backend
from mmops._core.torch_op import TensorOp
from mmops.testing import calls
from mmops.testing.sample import Make, inputs_of


@functools.cache
def expected_outcome(op: Op, dtype: torch.dtype, name: str) -> calls.Outcome:
    """Run the `reference` function on a sample's float64 features, and let plain autograd follow it."""
    sample = inputs_of(op.name).build_samples(Make("cpu", dtype, widen=True))[name]
    kernel = get_backend(REFERENCE).find_kernel(op)
    # A reference with a backward of its own need not be differentiable. `gradcheck` tests that backward.
    if not isinstance(op, TensorOp) or kernel is None or kernel.backwards:
        return calls.run(op, REFERENCE, sample)
    with answered_by(op, functools.partial(_call_directly, op, kernel)):
        return calls.run(op, REFERENCE, sample)


def _call_directly(op: TensorOp, kernel: Kernel, given: Args) -> Any:
    args = op.without_empty_optionals(given)
    if op.is_trivial(args):
        return op.overload(*given)
    tensors = [
        tensor if tensor is None else tensor.to(_dtype_for(op, at, args)).contiguous()
        for at, tensor in enumerate(args[: len(op.tensors)])
    ]
    options = [list(each) if isinstance(each, tuple) else each for each in args[len(tensors) :]]
    returned, results = kernel.function(*tensors, *options), []
    # Ties each result to every leaf, so that one on which nothing depends has a gradient of zeros.
    leaves = [each for each in given[: len(tensors)] if each is not None and each.requires_grad]
    nothing = sum([each.flatten()[:0].sum() for each in leaves])
    for at, result in enumerate([returned] if op.single_output else returned):
        if at in op.differentiable_results:
            result = result + nothing
        elif result.requires_grad and op.outputs[at].grad is None:
            raise AssertionError(f"result {at} has a gradient in `reference`: say grad=True or grad=False")
        else:
            result = result.detach()
        results.append(result.to(op.result_dtype(op.outputs[at], args)))
    return results[0] if op.single_output else tuple(results)


def _dtype_for(op: TensorOp, at: int, args: Args) -> torch.dtype:
    spec = op.tensors[at]
    if spec.role == "coordinate":
        return torch.promote_types(args[at].dtype, torch.float32)
    if spec.role == "index":
        return args[at].dtype if args[at].dtype in spec.index_dtypes else spec.index_dtypes[-1]
    features: list[Tensor] = [args[n] for n, each in enumerate(op.tensors) if each.role == "feature"]
    return functools.reduce(torch.promote_types, [each.dtype for each in features if each is not None])
