"""Every Module exports, and gives what it gives in torch."""

import pytest
import torch
from torch import randn

import mmops
from mmops import ops
from mmops.testing import calls
from tests.export.test_copies import CASES, MODULES
from tests.export.test_trace import COMPOSED
from tests.onnx.exporting import Call, assert_agrees, by_both_exporters, export, in_onnx_runtime, needs_dynamo

DENSE_MODULES = [name for name in MODULES if not issubclass(getattr(ops, name), ops.SparseModule)]
LEAST_OPSETS = {"DynamicScatter": 18, "RoIAwarePool3d": 18, "SimpleRoIAlign": 16}


@pytest.fixture(autouse=True)
def on_reference():
    with mmops.use_backend("reference"):
        yield


def assert_export(exporter, names, opset):
    def inputs():
        return [CASES[name][1](randn(2, 9, 4, 4)) for name in names]

    def call(*tensors, **modules):
        given = iter(tensors)
        arguments = calls.map_tensors(lambda _: next(given), example)
        return calls.tensors_in([modules[name](*each) for name, each in zip(names, arguments, strict=True)])

    example, model = inputs(), Call(call, **{name: getattr(ops, name)(*CASES[name][0]) for name in names})
    proto = export(exporter, model, [each.clone() for each in calls.tensors_in(example)], opset=opset)
    assert_agrees(in_onnx_runtime(proto), model, *calls.tensors_in(inputs()))


@pytest.mark.parametrize("name", DENSE_MODULES)
def test_a_module_at_the_least_opset(name):
    assert_export("torchscript", [name], LEAST_OPSETS.get(name, 11))


@needs_dynamo
@pytest.mark.parametrize("names", [DENSE_MODULES[at::6] for at in range(6)], ids="-".join)
def test_modules_by_the_dynamo_exporter(names):
    assert_export("dynamo", names, 20)


@pytest.mark.parametrize("name", COMPOSED)
def test_a_function_that_is_no_op_of_its_own(name):
    function, shapes = COMPOSED[name]
    model = Call(lambda *tensors: calls.tensors_in(function(*tensors)))
    run = in_onnx_runtime(export("torchscript", model, [torch.rand(shape) for shape in shapes]))
    assert_agrees(run, model, *[torch.rand(shape) for shape in shapes])


@by_both_exporters
def test_a_sparse_network_takes_any_number_of_sites(exporter):
    def call(features, sites, layers):
        return [layers(ops.SparseConvTensor(features, sites, [8, 8], 2)).dense()]

    def inputs(share):
        sites = (torch.rand(2, 8, 8) < share).nonzero().int()
        return randn(len(sites), 3), sites

    layers = ops.SparseSequential(
        ops.SubMConv2d(3, 3, 3),
        ops.SparseConv2d(3, 3, 2, 2, indice_key="down"),
        ops.SparseInverseConv2d(3, 3, 2, "down"),
        ops.SparseMaxPool2d(2, 2),
        ops.SparseConvTranspose2d(3, 3, 2, 2),
    )
    model = Call(call, layers=layers)
    run = in_onnx_runtime(export(exporter, model, inputs(0.3), [(0,), (0,)]))
    for share in (0.6, 0):
        assert_agrees(run, model, *inputs(share))
