"""Exporting a function by either exporter, and running the file."""

import io
import os

import onnx
import pytest
import torch
from torch import nn
from torch.export import Dim

from mmops.bench.openvino_peer import import_openvino
from mmops.testing import assert_close
from tests.export.models import randomised
from tests.versions import needs_torch

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

needs_dynamo = needs_torch("2.8", "the dynamo exporter")
by_both_exporters = pytest.mark.parametrize(
    "exporter", [pytest.param("dynamo", marks=needs_dynamo), "torchscript"]
)


class Call(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleDict(layers)
        randomised(self).eval()

    def forward(self, *tensors):
        return self.function(*tensors, **self.layers)


def export(exporter, model, example, dynamic=None, opset=20, **options):
    """Return the file of a plain export. `dynamic` has, for each input, the axes whose sizes may vary."""
    names = [f"input{at}" for at in range(len(example))]
    options |= {"opset_version": opset, "input_names": names, "verbose": False}
    if exporter == "dynamo":
        shapes = (tuple(dict.fromkeys(axes, Dim.DYNAMIC) for axes in dynamic),) if dynamic else None
        program = torch.onnx.export(model, tuple(example), dynamo=True, dynamic_shapes=shapes, **options)
        proto = program.model_proto
    else:
        axes = {
            name: {at: f"{name}_{at}" for at in it} for name, it in zip(names, dynamic or (), strict=False)
        }
        torch.onnx.export(
            model, tuple(example), file := io.BytesIO(), dynamo=False, dynamic_axes=axes, **options
        )
        proto = onnx.load_from_string(file.getvalue())
    onnx.checker.check_model(proto, full_check=True)
    assert {node.domain for node in proto.graph.node} == {""} and not proto.functions
    return proto


def operators(proto):
    return {node.op_type for node in proto.graph.node}


def _feed(proto, tensors):
    """An exporter may drop an input that nothing reads."""
    return {slot.name: tensors[int(slot.name.removeprefix("input"))].numpy() for slot in proto.graph.input}


def in_onnx_runtime(proto):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    return lambda *tensors: [torch.from_numpy(each) for each in session.run(None, _feed(proto, tensors))]


def in_openvino(proto):
    core = import_openvino().Core()
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1, "ENABLE_CPU_PINNING": False}
    model = core.compile_model(core.read_model(proto.SerializeToString()), "CPU", settings)
    return lambda *tensors: [torch.from_numpy(it) for it in model(_feed(proto, tensors)).to_tuple()]


def assert_agrees(run, model, *tensors):
    with torch.no_grad():
        assert_close(run(*tensors), list(model(*tensors)))
