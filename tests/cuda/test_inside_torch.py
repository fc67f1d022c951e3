"""The Triton kernels under CUDA graphs, Inductor and autocast, which only a real GPU can show."""

import pytest
import torch

import mmops
from mmops.testing import Make, assert_close, calls
from mmops.testing.sample import inputs_of
from tests.cuda.device import with_gpu
from tests.cuda.kernels import triton_ops
from tests.export.conftest import data_dependent_sizes  # noqa: F401 (a fixture)
from tests.export.models import MODELS, outputs_and_gradients, randomised

pytestmark = with_gpu


@pytest.mark.parametrize("name", [name for name, op in triton_ops().items() if not op.waits_for_host])
def test_an_op_and_its_backward_are_captured_in_a_graph(name):
    op, inputs = triton_ops()[name], inputs_of(name)
    sample = next(iter(inputs.build_samples(Make("cuda", inputs.dtypes[0])).values()))
    args = op.normalise(*sample.args, **sample.kwargs)
    leaves = [
        each.requires_grad_()
        for spec, each in zip(op.tensors, args, strict=False)
        if spec.grad and each is not None
    ]

    def step():
        with mmops.use_backend("cuda"):
            results = calls.tensors_in(op(*args))
        outputs, results = [each for each in results if each.requires_grad], [x.detach() for x in results]
        return results, outputs and torch.autograd.grad(outputs, leaves, [x.detach() for x in outputs])

    expected, graph = step(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    graph.replay()
    assert_close(captured, expected)


@pytest.mark.usefixtures("data_dependent_sizes")
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("kind", MODELS)
def test_inductor_gives_eagers_outputs_and_gradients(kind, mode):
    model = randomised(kind()).cuda()
    compiled = torch.compile(model, mode=mode, fullgraph=True)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for _ in range(3):  # A CUDA graph is warmed, recorded, and replayed.
            inputs = [each.cuda() for each in kind.inputs(17)]
            torch.compiler.cudagraph_mark_step_begin()
            assert_close(outputs_and_gradients(compiled, inputs), outputs_and_gradients(model, inputs))
