"""ONNX graphs for the runtimes that are peers, and ONNX Runtime as one of them."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor


def one_node_model(
    operator: str,
    inputs: dict[str, Tensor],
    result: torch.dtype = torch.float32,
    constants: Collection[str] = (),
    **attributes: Any,
) -> tuple[bytes, dict[str, Tensor]]:
    """Return the serialised model of one operator, and its feed: the inputs that are not in `constants`."""
    from onnx import helper, numpy_helper

    def describe(name: str, like: Tensor, shape: Any) -> Any:
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(like.numpy().dtype), shape)

    inputs = {name: tensor.detach().contiguous() for name, tensor in inputs.items()}
    feed = {name: tensor for name, tensor in inputs.items() if name not in constants}
    graph = helper.make_graph(
        [helper.make_node(operator, list(inputs), ["result"], **attributes)],
        operator,
        [describe(name, tensor, tensor.shape) for name, tensor in feed.items()],
        [describe("result", torch.empty(0, dtype=result), None)],
        [numpy_helper.from_array(inputs[name].numpy(), name) for name in constants],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=10)
    return model.SerializeToString(), feed


def exported_model(function: Callable[..., Tensor], feed: dict[str, Tensor]) -> bytes:
    """Return the serialised model of a function of torch calls, which takes the tensors of `feed`."""
    import onnxscript  # noqa: F401 (the exporter needs it)

    module = type("Function", (torch.nn.Module,), {"forward": staticmethod(function)})().eval()
    program = torch.onnx.export(module, (*feed.values(),), input_names=[*feed], dynamo=True, verbose=False)
    assert program is not None
    return program.model_proto.SerializeToString()


def on_onnx_runtime(model: bytes, feed: dict[str, Tensor]) -> Callable[[], Tensor]:
    """Return a call that gives a model's first result, with as many threads as torch has."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Once a run has ended, spinning threads would take cores from the next contender.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    arrays = {name: tensor.numpy() for name, tensor in feed.items()}
    return lambda: torch.from_numpy(session.run(None, arrays)[0])


def onnx_call(*node: Any, **options: Any) -> Callable[[], Tensor]:
    """Return a call of one operator in ONNX Runtime. The arguments are those of `one_node_model`."""
    return on_onnx_runtime(*one_node_model(*node, **options))
