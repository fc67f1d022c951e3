import pytest
import torch
from torch import nn

from mmops import ops
from mmops.testing import assert_close
from tests.ops.sparse_layers import backbone, cloud
from tests.versions import needs_torch

SHAPE = [8, 9, 10]


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = backbone()

    def forward(self, features, indices):
        return self.layers(ops.SparseConvTensor(features, indices, SHAPE, 2)).dense()


def outcome(model, call, count):
    torch.manual_seed(count)
    x = cloud(count, 4, SHAPE)
    y = call(x.features, x.indices)
    # A bias before a batch norm has no gradient but rounding.
    weights = [each for name, each in model.named_parameters() if name.endswith("weight")]
    return y, torch.autograd.grad(y.square().sum(), [x.features, *weights])


def test_a_backbone_compiles_with_the_defaults():
    model = Encoder()
    compiled = torch.compile(model, backend="eager")
    for count in (60, 90):
        assert_close(outcome(model, compiled, count), outcome(model, model, count))


@needs_torch("2.8", "batch norm of a number of rows that depends on data")
@pytest.mark.usefixtures("data_dependent_sizes")
def test_one_graph_trains_on_any_number_of_sites():
    model = Encoder()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for count in (60, 90):
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_close(outcome(model, compiled, count), outcome(model, model, count))


@needs_torch("2.8", "batch norm of a number of rows that depends on data")
def test_an_exported_backbone_serves_other_sites():
    model, x = Encoder().eval(), cloud(60, 4, SHAPE)
    rows = {0: torch.export.Dim("rows")}
    program = torch.export.export(model, (x.features.detach(), x.indices), dynamic_shapes=(rows, rows))
    x = cloud(90, 4, SHAPE)
    assert_close(program.module()(x.features, x.indices), model(x.features, x.indices))
