"""The ops on voxels and 3D boxes in graphs, where the number of voxels is known only at run time."""

import pytest
import torch
from torch import nn
from torch.export import Dim

from mmops import ops
from mmops.testing import assert_close
from tests.export.models import outputs_and_gradients
from tests.versions import needs_torch

GRID = [0.3, 0.3, 2], [0, 0, 0, 2.1, 1.8, 2]


class Scan(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.scatter = nn.Linear(4, 3), ops.DynamicScatter(*GRID, average_points=False)
        self.hard, self.dynamic = ops.Voxelization(*GRID, 3), ops.Voxelization(*GRID, -1)
        self.cells, self.samples = ops.RoIAwarePool3d(2), ops.RoIPointPool3d(4)

    def forward(self, points, boxes):
        voxels, coors, counts = self.hard(points)
        centres = voxels[..., :3].sum(1) / counts[:, None]
        features, xyz = self.encoder(points), points[:, :3]
        return [
            coors,
            *self.scatter(features, self.dynamic(points)),
            self.cells(boxes, xyz, features),
            *self.samples(xyz[None], features[None], boxes[None]),
            ops.points_in_boxes_part(centres[None], boxes[None]),
            ops.boxes_iou3d(boxes, boxes),
            ops.nms3d(boxes, boxes[:, 0], 0.1),
            ops.nms3d_normal(boxes, boxes[:, 0], 0.1),
        ]


def inputs(count):
    return torch.rand(count, 4) * 2, torch.rand(5, 7) + 0.5


@pytest.mark.usefixtures("data_dependent_sizes")
def test_one_compiled_graph_gives_eagers_outputs_and_gradients():
    model = Scan()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for given in (inputs(40), inputs(23)):
        assert_close(outputs_and_gradients(compiled, given), outputs_and_gradients(model, given))


@needs_torch("2.8", "Dim.DYNAMIC, and guards that pass over sizes which depend on data")
def test_an_exported_program_runs_on_other_clouds():
    model = Scan()
    program = torch.export.export(model, inputs(40), dynamic_shapes=[{0: Dim.DYNAMIC}, {}]).module()
    points, boxes = inputs(23)
    for given in ((points, boxes), (points + 9, boxes)):
        assert_close(outputs_and_gradients(program, given), outputs_and_gradients(model, given))


def test_a_graph_that_calls_an_op_itself_gets_its_checks():
    points, boxes = inputs(3)
    with pytest.raises(ValueError, match="a grid must have 3 axes"):
        torch.ops.mmops.dynamic_voxelization(points, [1.0], [0.0], [4])
    with pytest.raises(ValueError, match=r"points must have shape \(B, N, 3\)"):
        torch.ops.mmops.points_in_boxes_all(points[None], boxes[None])
    with pytest.raises(ValueError, match=r"coors must have shape \(3, D\)"):
        torch.ops.mmops.dynamic_scatter(points, torch.zeros(2, 3, dtype=torch.int32), "max")
