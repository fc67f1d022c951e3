"""The module wrappers. They derive from torch's, which is how mmengine and others recognise them."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from mmops.ops._checks import as_int
from mmops.parallel import _steps
from mmops.parallel._devices import (
    Device,
    Devices,
    as_device,
    as_devices,
    as_ids,
    cpu_without_accelerator,
    default_devices,
)
from mmops.parallel._gather import gather
from mmops.parallel._replicas import replicate, run_all
from mmops.parallel._scatter import scatter_call, scatter_kwargs

# Each replica's arguments, and each replica's keywords.
Parts = tuple[Sequence[Sequence[Any]], Sequence[Mapping[str, Any]]]


def is_module_wrapper(module: Any) -> bool:
    """Tell whether `module` is a wrapper of mmops's, of torch's, or registered with mmengine."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return True
    mmengine_model = sys.modules.get("mmengine.model")
    return mmengine_model is not None and mmengine_model.is_model_wrapper(module)


class DataParallel(nn.DataParallel):
    """Splits each call over devices, runs a replica of the module on each, and gathers the outputs.

    The module is moved to the first device and is itself the first replica, so its buffers follow that
    replica's part of the batch. A subclass may override `scatter`, `replicate`, `parallel_apply` and
    `gather`, which take torch's arguments. As in torch, one device needs only the first.

    Args:
        module: The module to wrap. It stays reachable as `.module`.
        devices: As `scatter` takes them. Default: all devices of the accelerator, or else the CPU.
            On a machine with no accelerator, a device's number stands for the CPU.
        output_device: Where outputs are gathered. Default: the first device.
        dim: The batch axis of the inputs and outputs.
        device_ids: What torch and mmcv call `devices`.
    """

    output_device: Any  # A device, where torch keeps a number.

    def __init__(
        self,
        module: nn.Module,
        devices: Devices | None = None,
        output_device: Device | None = None,
        dim: int = 0,
        *,
        device_ids: Devices | None = None,
    ) -> None:
        nn.Module.__init__(self)  # Torch's constructor would drop every device where there is no GPU.
        if not isinstance(module, nn.Module):
            raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
        if devices is not None and device_ids is not None:
            raise TypeError("devices and device_ids are one argument, got both")
        name, given = ("device_ids", device_ids) if devices is None else ("devices", devices)
        is_default = devices is None and (device_ids is None or device_ids == [])
        self.devices = (
            default_devices(module) if is_default else as_devices(cpu_without_accelerator(given), name)
        )
        self.device_ids = [each.index for each in self.devices if each.index is not None]
        self.src_device_obj = self.devices[0]
        self.output_device = as_device(
            self.devices[0] if output_device is None else cpu_without_accelerator(output_device),
            "output_device",
        )
        self.dim = as_int("dim", dim)
        self.module = module.to(self.devices[0])

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "devices" not in state:  # mmcv's, which has no ids on the CPU.
            self.devices = as_devices(cpu_without_accelerator(self.device_ids) or -1)
            self.output_device = as_device(cpu_without_accelerator(state.get("output_device", -1)))
        self.src_device_obj = self.devices[0]

    def forward(self, /, *inputs: Any, **kwargs: Any) -> Any:
        parts, keywords = self._split(inputs, kwargs)
        if len(self.devices) == 1:
            return self._join(DataParallel.parallel_apply(self, [self.module], parts, keywords))
        replicas = self.replicate(self.module, as_ids(self.devices[: len(parts)]))
        return self._join(self.parallel_apply(replicas, parts, keywords))

    def scatter(self, inputs: Sequence[Any], kwargs: Mapping[str, Any] | None, device_ids: Devices) -> Parts:
        """Return each replica's arguments, and each one's keywords."""
        calls = scatter_call(inputs, kwargs or {}, self._named(device_ids), self.dim, apart=True)
        return tuple(args for args, _ in calls), tuple(keywords for _, keywords in calls)

    def replicate(self, module: Any, device_ids: Devices) -> list[Any]:
        """Return `module` itself for the first device, and a copy for each of the others."""
        return [module, *(replicate(module, device) for device in self._named(device_ids)[1:])]

    def parallel_apply(self, replicas: Sequence[Any], inputs: Sequence[Any], kwargs: Any) -> list[Any]:
        """Call each replica with its arguments, on its device."""
        bound = [
            functools.partial(replica, *(args if isinstance(args, list | tuple) else [args]), **keywords)
            for replica, args, keywords in zip(replicas, inputs, kwargs or [{}] * len(replicas), strict=True)
        ]
        return run_all(bound, self.devices[: len(bound)])

    def gather(self, outputs: Any, output_device: Device) -> Any:
        """Join the replicas' outputs."""
        return gather(outputs, output_device, self.dim)

    def train_step(self, /, *inputs: Any, **kwargs: Any) -> Any:
        """Run the module's `train_step` on the devices."""
        return self._step("train_step", _steps.mmengine_train_step, inputs, kwargs)

    def val_step(self, /, *inputs: Any, **kwargs: Any) -> Any:
        """Run the module's `val_step` on the devices."""
        return self._step("val_step", _steps.mmengine_predict_step, inputs, kwargs)

    def test_step(self, /, *inputs: Any, **kwargs: Any) -> Any:
        """Run the module's `test_step` on the devices."""
        return self._step("test_step", _steps.mmengine_predict_step, inputs, kwargs)

    def _step(self, name: str, for_mmengine: Callable[..., Any], inputs: Any, kwargs: Any) -> Any:
        _steps.step_of(self.module, name)
        if _steps.is_mmengine_step(self.module, name):
            return for_mmengine(self, *inputs, **kwargs)
        if len(self.devices) > 1 and hasattr(self.module, "data_preprocessor"):
            # Its data is not a batch yet, and a list of images would be split along the channels.
            raise NotImplementedError(
                f"{type(self.module).__name__} overrides mmengine's {name}, so DataParallel can't tell "
                f"how to split it: use one device, or DistributedDataParallel"
            )
        parts, keywords = self._split(inputs, kwargs)
        steps = [
            getattr(each, name) for each in self.replicate(self.module, as_ids(self.devices[: len(parts)]))
        ]
        with _steps.no_updates([*inputs, *kwargs.values()] if len(parts) > 1 else [], "on several replicas"):
            results = DataParallel.parallel_apply(
                self, steps, parts, keywords
            )  # An override expects Modules.
        totals = _steps.pop_totals(results, self.output_device) if len(parts) > 1 else {}
        gathered = self._join(results)
        if totals:
            gathered.update(totals)
        return gathered

    def _named(self, device_ids: Devices) -> list[torch.device]:
        """A subclass may pass on `self.device_ids`, which is empty on the CPU."""
        return self.devices if device_ids == [] else as_devices(device_ids, "device_ids")

    def _split(self, inputs: Any, kwargs: Any) -> Parts:
        devices = self.devices
        for name, tensor in itertools.chain(self.module.named_parameters(), self.module.named_buffers()):
            if tensor.device != devices[0]:
                raise ValueError(
                    f"module.{name} must be on the first device, {devices[0]}, got {tensor.device}"
                )
        parts, keywords = self.scatter(inputs, kwargs, as_ids(devices))
        # Torch's functions, which an override may call, give no parts for a call with no arguments.
        return (parts, keywords) if parts or keywords else ([()], [{}])

    def _join(self, outputs: list[Any]) -> Any:
        if len(self.devices) == 1:
            return gather(outputs, self.output_device, self.dim)
        return self.gather(outputs, as_ids([self.output_device])[0])


class DistributedDataParallel(nn.parallel.DistributedDataParallel):
    """Torch's wrapper, which also unwraps `DataContainer`s and has the three steps.

    It takes torch's arguments. Inputs go to the device that the module is on, so `device_ids` is not needed;
    for a module on the CPU it is ignored, which lets one script run with and without GPUs.
    """

    def __init__(
        self,
        module: nn.Module,
        device_ids: Devices | None = None,
        output_device: Device | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        device = next((each.device for each in module.parameters()), None)
        heeds_ids = device is not None and device.type != "cpu" and device_ids != []
        if heeds_ids and device_ids is not None and as_devices(device_ids, "device_ids") != [device]:
            raise ValueError(f"device_ids must name the module's device, {device}, got {device_ids!r}")
        # Given the ids, torch would move the inputs again, with those of a `cpu_only` container.
        super().__init__(module, None, None, *args, **kwargs)

    def forward(self, /, *inputs: Any, **kwargs: Any) -> Any:
        inputs, kwargs = self._placed(inputs, kwargs)
        return super().forward(*inputs, **kwargs)

    def scatter(self, inputs: Any, kwargs: Any, device_ids: Devices) -> Parts:
        """Return the one device's arguments and keywords. A subclass may override it, as in mmcv."""
        return scatter_kwargs(inputs, kwargs, device_ids, self.dim)

    def _placed(self, inputs: Any, kwargs: Any) -> tuple[Any, Any]:
        (inputs,), (kwargs,) = self.scatter(inputs, kwargs, as_ids([self.device]))
        return inputs, kwargs

    def train_step(self, /, *inputs: Any, **kwargs: Any) -> Any:
        """Run the module's `train_step`. Gradients are averaged whether backward runs in it or after it."""
        step = _steps.step_of(self.module, "train_step")
        if _steps.is_mmengine_step(self.module, "train_step"):
            return _steps.mmengine_train_step(self, *inputs, **kwargs)
        # Torch's forward, with the step in the place of the module's forward.
        inputs, kwargs = self._placed(inputs, kwargs)
        inputs, kwargs = self._pre_forward(*inputs, **kwargs)
        if not (self.find_unused_parameters or self.static_graph):
            self._post_forward(None)  # It needs no outputs, so it can be ready for a backward in the step.
            return step(*inputs, **kwargs)
        with _steps.no_updates([*inputs, *kwargs.values()], "with find_unused_parameters or static_graph"):
            return self._post_forward(step(*inputs, **kwargs))

    def val_step(self, /, *inputs: Any, **kwargs: Any) -> Any:
        """Run the module's `val_step`. No rank waits for another, so their data may differ in length."""
        return self._alone("val_step", inputs, kwargs)

    def test_step(self, /, *inputs: Any, **kwargs: Any) -> Any:
        """Run the module's `test_step`, as `val_step` does."""
        return self._alone("test_step", inputs, kwargs)

    def _alone(self, name: str, inputs: Any, kwargs: Any) -> Any:
        inputs, kwargs = self._placed(inputs, kwargs)
        return _steps.step_of(self.module, name)(*inputs, **kwargs)
