"""Sigmoid focal loss in one pass each way.

With `z` the logit, negated at the row's label, and `q = sigmoid(z)`, the loss is a factor times
`q ** gamma * softplus(z)`. The signs and factors of a block of elements are filled in first, so that the
arithmetic runs on full vectors however few the classes are.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from mmops.backends.cpu import backend
from mmops.backends.cpu._runtime import memory
from mmops.backends.cpu._runtime.jit import kernel, step
from mmops.backends.cpu._runtime.memory import Array, flat
from mmops.backends.cpu._runtime.scratch import scratch
from mmops.backends.cpu._runtime.threads import run_tasks, take, thread_count
from mmops.backends.cpu._simd import (
    LANES,
    Vector,
    exp_negative,
    fma,
    lane_sum,
    load,
    load_first,
    log1p_unit,
    maximum,
    minimum,
    prefetch,
    splat,
    store,
    store_first,
    where,
)

_BLOCK = 1024
_TASKS = 64
_WORK_PER_ELEMENT = 20
# Past this a sigmoid is exactly 0 or 1. Clamping there keeps 0 * inf out of the formulas.
_SATURATED = 1000.0


@backend.kernel("sigmoid_focal_loss", dtypes=memory.ALL_DTYPES)
def sigmoid_focal_loss(
    input: Tensor, target: Tensor, weight: Tensor | None, gamma: float, alpha: float, reduction: str
) -> Tensor:
    output = memory.empty(input.shape if reduction == "none" else (0,), input.dtype)
    sums = np.zeros(_TASKS)
    scale = 1 / len(input) if reduction == "mean" else 1.0
    _launch(_losses, input, target, weight, gamma, alpha, 1.0, flat(output), sums)
    return (
        output if reduction == "none" else torch.tensor(sums.sum() * scale, dtype=input.dtype, device="cpu")
    )


@sigmoid_focal_loss.backward(deterministic=True)
def sigmoid_focal_loss_backward(
    grad_output: Tensor,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    gamma: float,
    alpha: float,
    reduction: str,
) -> Tensor:
    grad_input, upstream, scale = memory.empty(input.shape, input.dtype), flat(grad_output), 1.0
    if reduction != "none":
        upstream, scale = upstream[:0], grad_output.item() / (len(input) if reduction == "mean" else 1)
    _launch(_gradients, input, target, weight, gamma, alpha, scale, flat(grad_input), upstream)
    return grad_input


def _launch(
    function: Callable[..., None],
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    gamma: float,
    alpha: float,
    scale: float,
    *arrays: Array,
) -> None:
    by_label = np.full(input.shape[1] + 1, scale)
    if weight is not None:
        by_label[:-1] *= flat(weight)
    threads = thread_count(_WORK_PER_ELEMENT * input.numel())
    run_tasks(function, threads, flat(input), flat(target), by_label, gamma, alpha, *arrays)


@step
def _elements_of(task: int, count: int) -> tuple[int, int]:
    """Tasks are long, since two threads that meet on a fresh huge page each wait for it to be cleared."""
    length = (count // (_TASKS * _BLOCK) + 1) * _BLOCK
    return task * length, min((task + 1) * length, count)


@step
def _expand_labels(
    signs: Array, factors: Array, start: int, count: int, target: Array, by_label: Array, alpha: float
) -> None:
    """Fill in a block, row by row. The last vector of a row spills over, and the next row covers that."""
    classes = len(by_label) - 1
    row = start // classes
    for begin in range(row * classes - start, count, classes):
        label = target[row] if target[row] >= 0 else classes
        others = splat(factors, (1 - alpha) * by_label[label])
        for at in range(max(begin, 0), min(begin + classes, count), LANES):
            store(signs, at, splat(signs, 1))
            store(factors, at, others)
        if label < classes and 0 <= begin + label < count:
            signs[begin + label], factors[begin + label] = -1, alpha * by_label[label]
        row += 1


@step
def _fill_exponentials(smalls: Array, input: Array, start: int, count: int) -> None:
    """Find `exp(-|z|)`. In one loop with the rest, the steps would mostly wait for each other."""
    for at in range(0, count, LANES):
        z = load_first(input, start + at, count - at)
        store(smalls, at, exp_negative(minimum(z, 0 - z)))


@step
def _terms(z: Vector, small: Vector, gamma: float) -> tuple[Vector, Vector, Vector, Vector]:
    """Return `q`, `1 - q`, `q ** gamma` and `softplus(z)`, none by a subtraction that could cancel."""
    log, large = log1p_unit(small), 1 / (1 + small)
    q, rest = where(z < 0, small * large, large), where(z < 0, large, small * large)
    modulation = q * q if gamma == 2 else exp_negative((maximum(minimum(z, 0), -_SATURATED) - log) * gamma)
    return q, rest, modulation, maximum(z, 0) + log


@kernel
def _losses(
    queue: Array,
    input: Array,
    target: Array,
    by_label: Array,
    gamma: float,
    alpha: float,
    output: Array,
    sums: Array,
) -> None:
    """Fill `output`, unless it is empty, and `sums` with a sum for each task."""
    signs, factors = scratch(input, _BLOCK + LANES), scratch(input, _BLOCK + LANES)
    smalls, task = scratch(input, _BLOCK), take(queue)
    while task < _TASKS:
        total = 0.0
        begin, end = _elements_of(task, len(input))
        for start in range(begin, end, _BLOCK):
            count, partial = min(len(input) - start, _BLOCK), splat(input, 0)
            _expand_labels(signs, factors, start, count, target, by_label, alpha)
            _fill_exponentials(smalls, input, start, count)
            for at in range(0, count, LANES):
                prefetch(input, start + _BLOCK + at)
                prefetch(output, start + _BLOCK + at)
                z = load_first(input, start + at, count - at) * load_first(signs, at, count - at)
                _, _, modulation, softplus = _terms(z, load(smalls, at), gamma)
                loss = modulation * softplus * load_first(factors, at, count - at)
                partial += loss
                if len(output):
                    store_first(output, start + at, loss, count - at)
            total += lane_sum(partial)
        sums[task] = total
        task = take(queue)


@kernel
def _gradients(
    queue: Array,
    input: Array,
    target: Array,
    by_label: Array,
    gamma: float,
    alpha: float,
    grad_input: Array,
    upstream: Array,
) -> None:
    """An empty `upstream` stands for ones."""
    signs, factors = scratch(input, _BLOCK + LANES), scratch(input, _BLOCK + LANES)
    smalls, task = scratch(input, _BLOCK), take(queue)
    while task < _TASKS:
        begin, end = _elements_of(task, len(input))
        for start in range(begin, end, _BLOCK):
            count = min(len(input) - start, _BLOCK)
            _expand_labels(signs, factors, start, count, target, by_label, alpha)
            _fill_exponentials(smalls, input, start, count)
            for at in range(0, count, LANES):
                prefetch(input, start + _BLOCK + at)
                prefetch(upstream, start + _BLOCK + at)
                prefetch(grad_input, start + _BLOCK + at)
                sign = load(signs, at)
                z = load_first(input, start + at, count - at) * sign
                q, rest, modulation, softplus = _terms(z, load(smalls, at), gamma)
                slope = (
                    modulation
                    * fma(rest * minimum(softplus, _SATURATED), gamma, q)
                    * sign
                    * load(factors, at)
                )
                if len(upstream):
                    slope *= load_first(upstream, start + at, count - at)
                store_first(grad_input, start + at, slope, count - at)
        task = take(queue)
