"""ONNX Runtime as a peer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def onnx_call(
    operator: str, inputs: dict[str, Tensor], result: torch.dtype = torch.float32, **attributes: Any
) -> Callable[[], Tensor]:
    """Return a call of one ONNX operator on host tensors, with as many threads as torch has."""
    import onnxruntime
    from onnx import helper

    def describe(name: str, like: Tensor, shape: Any) -> Any:
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(like.numpy().dtype), shape)

    inputs = {name: tensor.detach().contiguous() for name, tensor in inputs.items()}
    graph = helper.make_graph(
        [helper.make_node(operator, list(inputs), ["result"], **attributes)],
        operator,
        [describe(name, tensor, tensor.shape) for name, tensor in inputs.items()],
        [describe("result", torch.empty(0, dtype=result), None)],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Once a run has ended, spinning threads would take cores from the next contender.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    feed = {name: tensor.numpy() for name, tensor in inputs.items()}
    return lambda: torch.from_numpy(session.run(None, feed)[0])
