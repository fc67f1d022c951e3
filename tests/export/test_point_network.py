"""A small PointNet++ through `torch.compile` and `torch.export`, at any size of cloud."""

import torch
from torch import nn

from mmops import ops
from mmops.testing import assert_close
from tests.export.models import outputs_and_gradients
from tests.export.test_export import export, reloaded


class PointNetwork(nn.Module):
    dynamic = ((2,), (1,))

    def __init__(self):
        super().__init__()
        self.sample, self.mix = ops.PointsSampler([3], ["FS"]), nn.Conv2d(14, 2, 1)
        self.groups = nn.ModuleList([ops.QueryAndGroup(0.5, 4), ops.QueryAndGroup(None, 4)])

    def forward(self, features, xyz):
        centres = ops.gather_points(xyz.mT, self.sample(xyz, features)).mT
        pooled = self.mix(torch.cat([group(xyz, centres, features) for group in self.groups], 1)).sum(3)
        distances, nearest = ops.three_nn(xyz, centres)
        spread = ops.three_interpolate(pooled, nearest, distances.neg().softmax(2))
        return [spread, *ops.chamfer_distance(spread.mT, pooled.mT)[:2]]

    @staticmethod
    def inputs(count):
        return torch.randn(2, 4, count), torch.rand(2, count, 3)


def test_one_graph_gives_eagers_outputs_and_gradients():
    model = PointNetwork()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for count in (17, 40):
        inputs = model.inputs(count)
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_close(outputs_and_gradients(compiled, inputs), outputs_and_gradients(model, inputs))


def test_a_saved_program_runs_at_other_sizes():
    model = PointNetwork()
    loaded = reloaded(export(model)).module()
    for count in (30, 5):
        inputs = model.inputs(count)
        assert_close(outputs_and_gradients(loaded, inputs), outputs_and_gradients(model, inputs))
