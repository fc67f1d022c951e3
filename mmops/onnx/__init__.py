"""Makes `torch.onnx.export` write the ops as standard ONNX operators. Importing mmops is all it takes."""

from mmops.onnx import _attention, _convolution, _pooling, _suppression  # noqa: F401
