"""Makes `torch.onnx.export` write the ops as standard ONNX operators. Importing mmops is all it takes.

Each exporter is taught an op when it meets it, so that importing mmops imports nothing of ONNX.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from mmops._core import torch_private
from mmops._core.torch_op import TensorOp

__all__ = ["register_symbolics", "translations"]


def register_symbolics() -> None:
    """Teach the ops to the TorchScript exporter. Only a scripted or loaded `ScriptModule` needs this call."""
    from mmops.onnx import _torchscript

    _torchscript.register_symbolics()


def translations() -> dict[Any, Callable[..., Any]]:
    """Return a `custom_translation_table`, for a version of torch whose exporter does not find the ops."""
    from mmops.onnx import _dynamo

    return _dynamo.translations()


def _teach_exporter(op: TensorOp) -> None:
    if "torch.onnx" not in sys.modules or not torch.onnx.is_in_onnx_export():
        return
    if torch.jit.is_tracing():
        register_symbolics()
    else:
        torch_private.add_onnx_translation(op.overload, translations)


TensorOp.before_graph.append(_teach_exporter)
