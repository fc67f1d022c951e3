"""What the wrappers must know of the two conventions for `train_step`, mmengine's and mmcv 1's."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from mmops.parallel._containers import is_from_mmengine
from mmops.parallel._replicas import uncompiled


def step_of(module: nn.Module, name: str) -> Any:
    step = getattr(module, name, None)
    if step is None:
        raise AttributeError(f"the wrapped module must have a {name}, but {type(module).__name__} has none")
    return step


def is_mmengine_step(module: nn.Module, name: str) -> bool:
    """Tell whether a step is `BaseModel`'s own, which a wrapper runs around its own `forward`."""
    owner = next((cls for cls in type(uncompiled(module)).__mro__ if name in vars(cls)), object)
    return owner.__name__ == "BaseModel" and is_from_mmengine(owner, "BaseModel")


def mmengine_train_step(wrapper: Any, data: Any, optim_wrapper: Any) -> dict[str, torch.Tensor]:
    with optim_wrapper.optim_context(wrapper):
        losses = _call_with(wrapper, wrapper.module.data_preprocessor(data, True), mode="loss")
    loss, log_vars = wrapper.module.parse_losses(losses)
    optim_wrapper.update_params(loss)
    return log_vars


def mmengine_predict_step(wrapper: Any, data: Any) -> Any:
    return _call_with(wrapper, wrapper.module.data_preprocessor(data, False), mode="predict")


def _call_with(wrapper: nn.Module, data: Any, mode: str) -> Any:
    if not isinstance(data, Mapping | list | tuple):
        raise TypeError(f"data_preprocessor must return a dict, list or tuple, got {type(data).__name__}")
    return wrapper(**data, mode=mode) if isinstance(data, Mapping) else wrapper(*data, mode=mode)


def pop_totals(results: list[Any], device: torch.device) -> dict[str, Any]:
    """Take `loss`, `log_vars` and `num_samples` out of the replicas' results, and merge them."""
    if not all(isinstance(each, dict) and "loss" in each for each in results):
        return {}
    totals: dict[str, Any] = {}
    shares = [1 / len(results)] * len(results)
    if all("num_samples" in each for each in results):
        counts = [each.pop("num_samples") for each in results]
        total = totals["num_samples"] = sum(counts)
        shares = [count / total for count in counts] if total else shares

    def mean(values: list[Any]) -> Any:
        moved = [each.to(device) if isinstance(each, torch.Tensor) else each for each in values]
        return sum(share * value for share, value in zip(shares, moved, strict=True))

    if all(_is_scalar(each["loss"]) for each in results):
        totals["loss"] = mean([each.pop("loss") for each in results])
    logs = [each.get("log_vars") for each in results]
    if all(
        isinstance(log, dict) and log.keys() == logs[0].keys() and all(map(_is_scalar, log.values()))
        for log in logs
    ):
        totals["log_vars"] = type(logs[0])({key: mean([log[key] for log in logs]) for key in logs[0]})
        for each in results:
            del each["log_vars"]
    return totals


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "ndim", None) == 0


@contextlib.contextmanager
def no_updates(arguments: list[Any], where: str) -> Iterator[None]:
    """Refuse a step of any optimizer among `arguments`, where the gradients are not summed until later."""

    def refuse(*_: Any) -> None:
        raise RuntimeError(
            f"a train_step that steps the optimizer can't run {where}: return the loss and step outside it"
        )

    with contextlib.ExitStack() as hooks:
        for argument in arguments:
            optimizer = getattr(argument, "optimizer", argument)  # mmengine wraps it.
            if isinstance(optimizer, torch.optim.Optimizer):
                hooks.enter_context(optimizer.register_step_pre_hook(refuse))
        yield
