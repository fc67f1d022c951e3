import torch

from mmops.ops import CARAFEPack, DeformConv2dPack, MaskedConv2d, ModulatedDeformConv2dPack, SAConv2d
from mmops.testing import assert_close


def test_the_layers_trace_as_one_graph_for_all_sizes():
    layers = torch.nn.Sequential(
        DeformConv2dPack(2, 4, 3, padding=1),
        ModulatedDeformConv2dPack(4, 4, 3, stride=2, padding=1),
        SAConv2d(4, 4, 3, padding=1, use_deform=True),
        CARAFEPack(4, 2, compressed_channels=4),
    )
    masked, graphs = MaskedConv2d(4, 2, 1), []

    def model(x):
        features = layers(x)
        return masked(features, features[:, 0] > 0.5)

    def keep(graph, inputs):
        graphs.append(graph)
        return graph

    compiled = torch.compile(model, backend=keep, fullgraph=True, dynamic=True)
    for shape in ((3, 2, 9, 11), (5, 2, 14, 12)):
        x = torch.randn(shape)
        assert_close(compiled(x), model(x))
    assert len(graphs) == 1
