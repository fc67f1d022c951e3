"""mmcv's functions on lists of pairs."""

import pytest
import torch

from mmops import ops
from mmops.ops import sparse_functional, sparse_ops
from mmops.testing import assert_close
from tests.ops.sparse_layers import cloud


def test_output_sizes():
    assert sparse_ops.get_conv_output_size([41, 9], [3, -1], [2, 1], [1, 0], [1, 1]) == [21, 1]
    assert sparse_ops.get_deconv_output_size([5, 5], [3, 3], [1, 2], [0, 1], [2, 1], [0, 1]) == [9, 10]
    with pytest.raises(ValueError, match="kernel_size must be at least 1"):
        sparse_ops.get_deconv_output_size([5], [-1], [1], [0], [1], [0])


@pytest.mark.parametrize("flags", [{}, {"subm": True}, {"transpose": True}])
def test_pairs_are_those_of_a_loop(host_backend, flags):
    x = cloud(25, 1, [6, 7])
    sites, pairs, counts = sparse_ops.get_indice_pairs(x.indices, 2, [6, 7], 3, 2, 1, **flags)
    assert pairs.shape == (9, 2, 25) and sites.dtype == pairs.dtype == counts.dtype == torch.int32
    stride = 1 if "subm" in flags else 2
    for tap in range(9):
        expected = []
        for row, site in enumerate(x.indices.tolist()):
            for out_row, out_site in enumerate(sites.tolist()):
                (n, y, z), fine = (site, out_site) if "transpose" in flags else (out_site, site)
                if [n, y * stride - 1 + tap // 3, z * stride - 1 + tap % 3] == fine:
                    expected.append([row, out_row])
        assert pairs[tap].T.tolist() == expected + [[-1, -1]] * (25 - len(expected))
        assert counts[tap] == len(expected)


def test_the_functions_give_what_the_layers_give(host_backend):
    x, down = cloud(25, 3, [6, 7]), ops.SparseConv2d(3, 4, 3, 2, 1, indice_key="a")
    up, same = ops.SparseInverseConv2d(4, 2, 3, "a", bias=False), ops.SubMConv2d(3, 2, 3, bias=False)
    sites, *links = sparse_ops.get_indice_pairs(x.indices, 2, [6, 7], 3, 2, 1)
    _, *own_links = sparse_ops.get_indice_pairs(x.indices, 2, [6, 7], subm=True)
    y, rows = down(x), len(sites)
    assert_close(sparse_functional.indice_conv(x.features, down.weight, *links, rows) + down.bias, y.features)
    fused = sparse_ops.fused_indice_conv(x.features, down.weight, down.bias, *links, rows, False, False)
    assert_close(fused, y.features)
    assert_close(
        sparse_functional.indice_subm_conv(x.features, same.weight, *own_links, 25), same(x).features
    )

    z = up(y).features
    assert_close(sparse_functional.indice_inverse_conv(y.features, up.weight, *links, 25), z)
    with torch.no_grad():
        gradients = sparse_ops.indice_conv_backward(y.features, up.weight, z, *links, inverse=True)
    assert_close(gradients, torch.autograd.grad(z, [y.features, up.weight], z))

    pooled = ops.SparseMaxPool2d(3, 2, 1)(x).features
    assert_close(sparse_functional.indice_maxpool(x.features, *links, rows), pooled)
    gradient = sparse_ops.indice_maxpool_backward(x.features, pooled, pooled, *links)
    assert_close(gradient, torch.autograd.grad(pooled, x.features, pooled)[0])


@pytest.mark.parametrize("second_tap", [[[0, 1], [0, 0]], [[0, 2], [0, 1]], [[0, 1], [-1, 1]]])
def test_pairs_that_no_layer_makes_raise(second_tap):
    pairs, counts = torch.tensor([[[0, 1], [0, 1]], second_tap]), torch.tensor([2, 2])
    with pytest.raises(ValueError, match="tap 1 of indice_pairs"):
        sparse_ops.indice_conv(torch.ones(2, 1), torch.ones(2, 1, 1), pairs, counts, 2)
