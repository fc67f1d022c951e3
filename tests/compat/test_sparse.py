import torch

from mmops import ops
from mmops.testing import assert_close
from tests.ops.sparse_layers import cloud


def test_configs_find_the_sparse_convolutions(installed):
    from mmcv.cnn import build_conv_layer

    for name in (
        "SparseConv2d",
        "SparseConv4d",
        "SubMConv3d",
        "SparseConvTranspose3d",
        "SparseInverseConv3d",
    ):
        layer = build_conv_layer({"type": name, "indice_key": "a"}, 4, 8, 3, bias=False)
        assert type(layer) is getattr(ops.sparse_conv, name)


def test_mmcvs_functions_on_pairs(installed):
    from mmcv.ops.sparse_functional import SubMConvFunction
    from mmcv.ops.sparse_ops import get_indice_pairs

    x, layer = cloud(20, 3, [5, 5]), ops.SubMConv2d(3, 2, 3, bias=False)
    _, *links = get_indice_pairs(x.indices, 2, [5, 5], subm=True)
    assert_close(
        SubMConvFunction.apply(x.features, layer.weight, *links, torch.tensor(20)), layer(x).features
    )
