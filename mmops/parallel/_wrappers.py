"""The module wrappers. They derive from torch's, which is how mmengine and others recognise them."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from mmops.ops._checks import as_int
from mmops.parallel import _steps
from mmops.parallel._devices import Device, Devices, as_device, as_devices, default_devices
from mmops.parallel._gather import gather
from mmops.parallel._replicas import replicate, run_all
from mmops.parallel._scatter import scatter_call


def is_module_wrapper(module: Any) -> bool:
    """Tell whether `module` is a wrapper of mmops's, of torch's, or registered with mmengine."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return True
    mmengine_model = sys.modules.get("mmengine.model")
    return mmengine_model is not None and mmengine_model.is_model_wrapper(module)


class DataParallel(nn.DataParallel):
    """Splits each call over devices, runs a replica of the module on each, and gathers the outputs.

    The module is moved to the first device and is itself the first replica, so its buffers follow that
    replica's part of the batch.

    Args:
        module: The module to wrap. It stays reachable as `.module`.
        devices: As `scatter` takes them. Default: all devices of the accelerator, or else the CPU.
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
        if devices is not None:
            self.devices = as_devices(devices)
        elif device_ids is None or device_ids == []:
            self.devices = default_devices(module)
        else:
            self.devices = as_devices(device_ids, "device_ids")
        self.device_ids = [each.index for each in self.devices if each.index is not None]
        self.output_device = as_device(
            self.devices[0] if output_device is None else output_device, "output_device"
        )
        self.dim = as_int("dim", dim)
        self.module = module.to(self.devices[0])

    def forward(self, /, *inputs: Any, **kwargs: Any) -> Any:
        return gather(self._run("__call__", self._split(inputs, kwargs)), self.output_device, self.dim)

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
        calls = self._split(inputs, kwargs)
        with _steps.no_updates([*inputs, *kwargs.values()] if len(calls) > 1 else [], "on several replicas"):
            results = self._run(name, calls)
        totals = _steps.pop_totals(results, self.output_device) if len(calls) > 1 else {}
        gathered = gather(results, self.output_device, self.dim)
        if totals:
            gathered.update(totals)
        return gathered

    def _split(self, inputs: Any, kwargs: Any) -> list[Any]:
        return scatter_call(inputs, kwargs, self.devices, self.dim, apart=True)

    def _run(self, method: str, calls: list[Any]) -> list[Any]:
        devices = self.devices[: len(calls)]
        for name, tensor in itertools.chain(self.module.named_parameters(), self.module.named_buffers()):
            if tensor.device != devices[0]:
                raise ValueError(
                    f"module.{name} must be on the first device, {devices[0]}, got {tensor.device}"
                )
        replicas = [self.module, *(replicate(self.module, device) for device in devices[1:])]
        bound = [
            functools.partial(getattr(replica, method), *args, **kwargs)
            for replica, (args, kwargs) in zip(replicas, calls, strict=True)
        ]
        return run_all(bound, devices)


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
        ((inputs, kwargs),) = scatter_call(inputs, kwargs, [self.device], self.dim)
        return super().forward(*inputs, **kwargs)

    def train_step(self, /, *inputs: Any, **kwargs: Any) -> Any:
        """Run the module's `train_step`. Gradients are averaged whether backward runs in it or after it."""
        step = _steps.step_of(self.module, "train_step")
        if _steps.is_mmengine_step(self.module, "train_step"):
            return _steps.mmengine_train_step(self, *inputs, **kwargs)
        # Torch's forward, with the step in the place of the module's forward.
        ((inputs, kwargs),) = scatter_call(inputs, kwargs, [self.device], self.dim)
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
        ((inputs, kwargs),) = scatter_call(inputs, kwargs, [self.device], self.dim)
        return _steps.step_of(self.module, name)(*inputs, **kwargs)
