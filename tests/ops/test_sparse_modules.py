from collections import OrderedDict

import pytest
import torch
from torch import nn

from mmops import ops
from mmops.ops.sparse_modules import RemoveGrid, ToDense
from mmops.testing import assert_close
from tests.ops.sparse_layers import cloud


def test_dense_puts_each_row_at_its_site():
    x = cloud(12, 3, [4, 5])
    expected = torch.zeros(2, 3, 4, 5)
    for (sample, row, column), values in zip(x.indices.tolist(), x.features, strict=True):
        expected[sample, :, row, column] = values
    assert_close(x.dense(), expected)
    assert_close(x.dense(channels_first=False), expected.permute(0, 2, 3, 1))
    assert x.dense().is_contiguous() and x.dense(False).is_contiguous()
    assert (x.sparity, x.spatial_size) == (12 / 40, 20)
    assert_close(torch.autograd.grad(x.dense(), x.features, expected)[0], x.features)


def test_scatter_nd():
    indices, updates = (
        torch.tensor([[[2, 0]], [[0, 1]]], dtype=torch.int32),
        torch.tensor([[[1, 2]], [[3, 4]]]),
    )
    assert ops.scatter_nd(indices, updates, (3, 2, 2)).flatten().tolist() == [
        0,
        0,
        3,
        4,
        0,
        0,
        0,
        0,
        1,
        2,
        0,
        0,
    ]
    with pytest.raises(ValueError, match="indices must have 1 to 1 columns"):
        ops.scatter_nd(indices, updates, [3])


def test_keys_are_those_of_sequential():
    first, second = nn.Linear(1, 1, bias=False), nn.ReLU()
    layers = ops.SparseSequential(first, last=second)
    layers.add(nn.Linear(1, 1, bias=False))
    layers.add(nn.Linear(1, 1, bias=False), "head")
    assert list(layers.state_dict()) == ["0.weight", "2.weight", "head.weight"]
    assert (len(layers), layers[0], layers[-3], list(layers[:2])) == (4, first, second, [first, second])
    assert list(ops.SparseSequential(OrderedDict(a=first)).state_dict()) == ["a.weight"]
    with pytest.raises(IndexError, match="index 4"):
        layers[4]
    with pytest.raises(ValueError, match="already a layer named 'a'"):
        ops.SparseSequential(OrderedDict(a=first), a=second)


def test_a_plain_layer_leaves_the_input_as_it_was():
    x = cloud(12, 3, [4, 5])
    features, x.grid = x.features, torch.zeros(1)
    y = ops.SparseSequential(nn.ReLU(), RemoveGrid())(x)
    assert x.features is features and x.grid is not None and y.grid is None
    assert_close(y.features, features.relu())


def test_layers_after_to_dense_get_a_tensor():
    x, layers = cloud(12, 3, [4, 5]), ops.SparseSequential(ToDense(), nn.Flatten())
    assert_close(layers(x), x.dense().flatten(1))
    assert layers.sparity_dict == {"0": 0.3}


def test_with_no_sites_only_layers_with_parameters_run():
    class Peak(nn.Module):
        def forward(self, features):
            return features / features.max()

    assert ops.SparseSequential(Peak(), nn.Linear(3, 5))(cloud(0, 3, [4, 5])).features.shape == (0, 5)


@pytest.mark.parametrize(("bias", "affine"), [(True, True), (False, True), (True, False)])
def test_fused_layers_give_what_evaluation_gives(bias, affine):
    layers = ops.SparseSequential(
        ops.SparseConv2d(3, 4, 3, 2, bias=bias),
        nn.BatchNorm1d(4, eps=0.1, momentum=1, affine=affine),
        nn.ReLU(),
        nn.BatchNorm1d(4),
        ops.SubMConv2d(4, 4, 3),
        nn.BatchNorm1d(4, track_running_stats=False),
    )
    for parameter in layers.parameters():
        nn.init.normal_(parameter)
    x = cloud(40, 3, [9, 9])
    layers(x)
    expected = layers.eval()(x).features
    fused = layers.fused()
    assert len(fused) == 5
    assert_close([fused(x).features, layers(x).features], [expected, expected])
