"""OpenVINO as a peer."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from mmops.bench.onnx_peer import one_node_model


def import_openvino() -> ModuleType:
    """Import OpenVINO without its telemetry.

    A plain import reports itself through `openvino_telemetry`. If that can't be imported, a stub is used.
    """
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    return openvino


def on_openvino(model: Any, feed: dict[str, Tensor]) -> Callable[[], Tensor]:
    """Return a call that gives a model's first result, in float32 and with as many threads as torch has.

    The model is a serialised ONNX model or an `openvino.Model`. Neither the inputs nor the result are
    copied, so the next call overwrites the result.
    """
    openvino = import_openvino()
    core = openvino.Core()
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_HYPER_THREADING": True,  # Or it may take fewer threads than it is given.
        "ENABLE_CPU_PINNING": False,
    }
    model = core.read_model(model) if isinstance(model, bytes) else model
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    shared = {name: openvino.Tensor(tensor.numpy(), shared_memory=True) for name, tensor in feed.items()}
    for name, tensor in shared.items():
        request.set_tensor(name, tensor)

    def call(_inputs_kept_alive: object = shared) -> Tensor:
        return torch.from_numpy(request.infer(share_outputs=True)[0])

    return call


def openvino_call(*node: Any, **options: Any) -> Callable[[], Tensor]:
    """Return a call of one ONNX operator in OpenVINO. The arguments are those of `one_node_model`."""
    return on_openvino(*one_node_model(*node, **options))
