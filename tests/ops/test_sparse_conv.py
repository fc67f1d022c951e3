import copy
import pickle
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import mmops
from mmops import ops
from mmops.ops.sparse_conv import SparseConv4d, SparseConvolution, SubMConv4d
from mmops.ops.sparse_modules import ToDense
from mmops.testing import assert_close
from tests.ops.sparse_layers import KINDS, backbone, check_against_dense, cloud


def at(*rows, shape, values=None, batch_size=1):
    features = torch.ones(len(rows), 1) if values is None else torch.tensor(values)[:, None]
    return ops.SparseConvTensor(features.requires_grad_(), torch.tensor(rows).int(), shape, batch_size)


def counting(layer):
    with torch.no_grad():
        layer.weight.copy_(torch.arange(layer.weight.numel()).view_as(layer.weight))
    return layer


@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_equals_the_dense_one(host_backend, kind):
    for seed in range(30):
        check_against_dense(kind, seed, dtype=(torch.float32, torch.float64)[seed % 3 == 0])


def test_four_axes_with_a_flat_kernel_are_three(host_backend):
    x = cloud(80, 2, [3, 4, 5, 4], batch_size=1)
    stacked = ops.SparseConvTensor(x.features, x.indices[:, 1:], [4, 5, 4], 3)
    for four, three in [(SubMConv4d, ops.SubMConv3d), (SparseConv4d, ops.SparseConv3d)]:
        one, other = four(2, 3, (1, 3, 3, 3), bias=False), three(2, 3, 3, bias=False)
        other.weight = nn.Parameter(one.weight[0])
        assert_close(one(x).dense()[0].transpose(0, 1), other(stacked).dense())


def test_output_padding_widens_a_transposed_layer(host_backend):
    x, layer = cloud(20, 2, [4, 5]), SparseConvolution(2, 2, 3, 3, 2, 1, 1, 1, False, False, 1, True)
    dense = nn.functional.conv_transpose2d(x.dense(), layer.weight.permute(2, 3, 0, 1), None, 2, 1, 1)
    assert_close(layer(x).dense(), dense)


def test_parameters_are_mmcvs():
    layer = ops.SparseConv3d(8, 16, (3, 1, 2))
    assert {key: tuple(each.shape) for key, each in layer.state_dict().items()} == {
        "weight": (3, 1, 2, 8, 16),
        "bias": (16,),
    }
    assert 0.95 < layer.weight.abs().max() * layer.weight[0].numel() ** 0.5 <= 1
    assert repr(layer) == "SparseConv3d(8, 16, kernel_size=[3, 1, 2])"


def test_a_pointwise_layer_keeps_the_rows_and_leaves_its_key_free():
    x, layer = cloud(20, 3, [5, 6]), ops.SparseConv2d(3, 4, 1, indice_key="a")
    y = layer(x)
    assert y.indices is x.indices
    assert_close(y.features, x.features @ layer.weight[0, 0] + layer.bias)
    assert ops.SparseInverseConv2d(4, 2, 1, "a")(y).indices is x.indices
    ops.SubMConv2d(4, 4, 1, indice_key="a")(ops.SubMConv2d(4, 4, 3, indice_key="a")(y))
    assert x.indice_dict["a"].geometry.kernel_size == [3, 3]


class TestKeys:
    def test_layers_with_one_key_share_the_same_int32_tables(self):
        x = cloud(30, 4, [5, 6, 7])
        y = ops.SubMConv3d(4, 4, 3, indice_key="a")(x)
        rulebook = x.indice_dict["a"]
        z = ops.SubMConv3d(4, 4, 3, padding=1, indice_key="a")(y)
        assert z.indice_dict is x.indice_dict
        assert z.indice_dict["a"] is rulebook
        assert rulebook.sources.dtype == rulebook.targets.dtype == torch.int32

    def test_another_kernel_of_as_many_taps_reuses_the_links_and_warns(self):
        x = cloud(30, 2, [6, 6])
        tall, wide = (ops.SubMConv2d(2, 2, size, bias=False, indice_key="a") for size in [(3, 1), (1, 3)])
        wide.weight = nn.Parameter(tall.weight.transpose(0, 1))
        expected = tall(x).features
        with pytest.warns(UserWarning, match=r"'a' holds the links of .* \[3, 1\].* also serve .* \[1, 3\]"):
            assert_close(wide(x).features, expected)

    def test_the_cube_of_cylinder3d_applies_its_first_plane(self):
        x = cloud(60, 2, [4, 5, 5])
        plane, cube = (ops.SubMConv3d(2, 2, size, bias=False, indice_key="a") for size in [(1, 3, 3), 3])
        plane.weight = nn.Parameter(cube.weight[:1])
        expected = plane(x).features
        with pytest.warns(UserWarning, match="also serve"):
            assert_close(cube(x).features, expected)

    @pytest.mark.parametrize("sizes", [(3, 5), (5, 3), ((1, 3), 3), (3, (3, 1))])
    def test_another_number_of_taps_raises(self, sizes):
        layers = ops.SparseSequential(*(ops.SubMConv2d(2, 2, size, indice_key="a") for size in sizes))
        with pytest.raises(ValueError, match="indice_key 'a' holds the links of kernel_size"):
            layers(cloud(9, 2, [6, 6]))

    def test_a_key_of_other_sites_raises(self):
        first, last = (ops.SubMConv2d(2, 2, 3, indice_key="a") for _ in range(2))
        with pytest.raises(ValueError, match=r"indice_key 'a' holds links for 9 sites in a grid of \[6, 6\]"):
            ops.SparseSequential(first, ops.SparseConv2d(2, 2, 2, 2), last)(cloud(9, 2, [6, 6]))

    @pytest.mark.parametrize("kernel", [1, 3])
    @pytest.mark.parametrize("key", ["up", None])
    def test_an_unknown_key_raises(self, key, kernel):
        y = ops.SparseConv2d(2, 2, 3, 2, indice_key="down")(cloud(9, 2, [6, 6]))
        with pytest.raises(ValueError, match=rf"indice_key {key!r}; the keys are \['down'\]"):
            ops.SparseInverseConv2d(2, 2, kernel, key)(y)


class TestBadInput:
    @pytest.mark.parametrize(
        "use", [ops.SubMConv2d(1, 1, 3), ops.SparseConv2d(1, 1, 3), ops.SparseMaxPool2d(2), ToDense()]
    )
    def test_bad_sites_raise_and_name_the_row(self, host_backend, use):
        with pytest.raises(ValueError, match=r"row 2 of indices, \[0, 3, 1\], repeats row 0"):
            use(at([0, 3, 1], [0, 1, 1], [0, 3, 1], [0, 1, 1], shape=[5, 5]))
        for site in ([0, 5, 0], [0, 0, -1], [1, 0, 0]):
            with pytest.raises(ValueError, match=r"row 1 of indices, \[.*\], is outside the grid"):
                use(at([0, 0, 0], site, shape=[5, 5]))

    def test_an_int64_site_does_not_wrap_into_the_grid(self):
        x = ops.SparseConvTensor(torch.ones(1, 1), torch.tensor([[0, 1, 2**32 + 1]]), [5, 5], 1)
        with pytest.raises(ValueError, match="outside the grid"):
            ops.SubMConv2d(1, 1, 3)(x)

    def test_wrong_shapes_and_types_raise(self):
        x, layer = cloud(9, 2, [6, 6]), ops.SubMConv2d(2, 2, 3)
        with pytest.raises(ValueError, match=r"indices must have shape \(N, 4\), got \(9, 3\)"):
            ops.SparseConvTensor(x.features, x.indices, [6, 6, 6], 2)
        with pytest.raises(ValueError, match="SubMConv3d takes a grid of 3 axes"):
            ops.SubMConv3d(2, 2, 3)(x)
        with pytest.raises(ValueError, match=r"features must have shape \(N, 3\), got \(9, 2\)"):
            ops.SubMConv2d(3, 2, 3)(x)
        with pytest.raises(TypeError, match="features must have one of the dtypes"):
            ops.SubMConv2d(2, 2, 1)(x.replace_feature(x.features.long()))
        with pytest.raises(TypeError, match="SubMConv2d takes a SparseConvTensor, got Tensor"):
            layer(x.features)
        with pytest.raises(ValueError, match="groups must divide"):
            ops.SubMConv2d(3, 2, 3, groups=2)
        x.features = x.features[:4]
        with pytest.raises(ValueError, match=r"features must have shape \(9, C\), got \(4, 2\)"):
            layer(x)

    def test_no_sites_give_an_empty_tensor_and_zero_gradients(self, host_backend):
        x, network = cloud(0, 4, [8, 8, 8]), backbone()
        y = network(x)
        assert (y.features.shape, y.indices.shape) == ((0, 8), (0, 4))
        assert_close(y.dense(), torch.zeros(2, 8, 4, 4, 4))
        y.dense().sum().backward()
        assert all(each.grad is not None and not each.grad.any() for each in network.parameters())
        assert all(each.isfinite().all() for each in network.buffers())


class TestWhereMmcvIsWrong:
    def test_strided_features_gradients_and_sites(self, host_backend):
        wide, layer = cloud(30, 5, [4, 5, 6]), ops.SparseConv3d(2, 3, 3, 2, 1)
        columns = wide.indices.long().T.contiguous().T
        outcomes = []
        for features, sites in [
            (wide.features[:, :2], columns),
            (wide.features[:, :2].clone(), wide.indices),
        ]:
            y = layer(ops.SparseConvTensor(features, sites, np.array([4, 5, 6]), torch.tensor(2)))
            upstream = torch.arange(3.0 * len(y.features)).view(3, -1).T
            upstream = upstream.contiguous() if outcomes else upstream
            gradients = torch.autograd.grad(y.features, [wide.features, layer.weight], upstream)
            outcomes.append([y.features, y.indices, *gradients])
        assert_close(*outcomes, rtol=0, atol=0)

    def test_a_negative_maximum(self, host_backend):
        assert ops.SparseMaxPool2d(2, 2)(at([0, 1, 1], shape=[2, 2], values=[-3.0])).features.item() == -3

    def test_every_tied_maximum_gets_the_gradient(self, host_backend):
        x = at([0, 0, 0], [0, 0, 1], [0, 1, 1], shape=[2, 2], values=[2.0, 1, 2])
        ops.SparseMaxPool2d(2, 2)(x).features.relu_().sum().backward()
        assert x.features.grad.flatten().tolist() == [1, 0, 1]

    def test_a_lone_site_gets_the_centre_weight_under_dilation(self, host_backend):
        layer = counting(ops.SubMConv2d(1, 1, 3, dilation=2, bias=False))
        assert layer(at([0, 2, 2], shape=[5, 5])).features.item() == 4

    def test_output_grids(self):
        x = at([0, 2, 2], shape=[5, 5])
        assert ops.SparseConv2d(1, 1, 1, stride=2)(x).spatial_shape == [3, 3]
        assert ops.SparseConvTranspose2d(1, 1, 3, dilation=2)(x).spatial_shape == [9, 9]
        assert ops.SparseConv2d(1, 1, 1, padding=1)(x).spatial_shape == [7, 7]

    def test_no_output_site(self, host_backend):
        x, up = at([0, 1, 1], shape=[5, 5]), ops.SparseInverseConv2d(1, 2, 1, "a")
        y = ops.SparseConv2d(1, 1, 1, stride=2, indice_key="a")(x)
        assert y.features.shape == (0, 1)
        z = up(y)
        assert_close(z.features, up.bias[None])
        z.features.sum().backward()
        assert (x.features.grad.tolist(), up.bias.grad.tolist()) == ([[0]], [1, 1])


def test_a_grid_of_more_than_2_to_the_31_cells(host_backend):
    near, network = cloud(300, 4, [9, 12, 12], batch_size=1), backbone()
    move = torch.tensor([63, 32, 1588, 1396], dtype=torch.int32)
    y = network(ops.SparseConvTensor(near.features, near.indices + move, [41, 1600, 1408], 64))
    expected = network(ops.SparseConvTensor(near.features, near.indices + 4 * move.sign(), [13, 16, 16], 5))
    assert_close(y.features, expected.features)
    assert_close(y.indices - y.indices[0], expected.indices - expected.indices[0])


def test_memory_follows_the_sites(host_backend):
    """One byte for each cell of this batch would be 256 TB."""
    indices = torch.randint(2**15, (2000, 4)).remainder(torch.tensor([8, *[2**15] * 3])).unique(dim=0)
    x = ops.SparseConvTensor(torch.ones(len(indices), 4), indices, [2**15] * 3, 8)
    assert len(backbone()(x).indices) == len(indices)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("channels", [(4, 32), (16, 16)], ids=str)
def test_the_bits_are_the_same_on_every_run_and_for_any_threads(autocast, channels):
    x, threads = cloud(5000, channels[0], [10, 40, 40]), torch.get_num_threads()
    network = ops.SparseSequential(
        ops.SubMConv3d(*channels, 3, bias=False),
        nn.ReLU(),
        ops.SparseConv3d(channels[1], 40, 3, 2, bias=False),
    )
    runs = []
    try:
        for count in (2, 2, 1, 3):
            torch.set_num_threads(count)
            with torch.autocast("cpu", torch.bfloat16, autocast):
                y = network(x).features
            runs.append([y, *torch.autograd.grad(y, [x.features, *network.parameters()], y.detach())])
    finally:
        torch.set_num_threads(threads)
    assert_close(runs[1:], runs[:1] * 3, rtol=0, atol=0)
    with mmops.use_backend("reference"), torch.autocast("cpu", torch.bfloat16, autocast):
        y = network(x).features
    expected = [y, *torch.autograd.grad(y, [x.features, *network.parameters()], runs[0][0].detach())]
    assert_close([each.to(y.dtype) for each in runs[0]], [each.to(y.dtype) for each in expected])


def test_a_backbone_trains_under_autocast(host_backend):
    x, network = cloud(200, 4, [8, 8, 8]), backbone()
    expected = network(x.replace_feature(x.features)).features
    with torch.autocast("cpu", torch.bfloat16):
        y = network(x).features
    assert y.dtype == torch.bfloat16
    assert_close(y.float(), expected, rtol=0, atol=0.03 * expected.abs().max().item())
    y.sum().backward()
    assert all(
        each.grad.dtype == torch.float32 and each.grad.isfinite().all() for each in network.parameters()
    )


class TestCheckpoints:
    @staticmethod
    def of_spconv2(layer, version=None):
        state = nn.Linear(1, 1).state_dict()
        state.update(weight=layer.weight.detach().movedim(-1, 0).contiguous(), bias=layer.bias.detach())
        state._metadata[""]["version"] = version or 1
        return state

    def test_the_other_layout_gives_the_same_sums(self):
        x, saved, loaded = cloud(30, 4, [5, 5, 5]), ops.SubMConv3d(4, 16, 3), ops.SubMConv3d(4, 16, 3)
        state = {f"0.{key}": value for key, value in self.of_spconv2(saved).items()}
        ops.SparseSequential(loaded).load_state_dict(state)
        assert state["0.weight"].shape == (16, 3, 3, 3, 4)
        assert_close(loaded(x).features, saved(x).features, rtol=0, atol=0)

    @pytest.mark.parametrize(
        ("stride", "expected"), [(1, [[0, 1, 2], [3, 4, 5]]), (2, [[0, 2, 4], [1, 3, 5]])]
    )
    def test_a_pointwise_weight_is_read_as_spconv_reads_it(self, stride, expected):
        layer = ops.SparseConv2d(2, 3, 1, stride, bias=False)
        layer.load_state_dict({"weight": torch.arange(6.0).view(3, 1, 1, 2)})
        assert layer.weight[0, 0].tolist() == expected

    def test_a_shape_that_fits_neither_is_refused(self):
        with pytest.raises(RuntimeError, match="size mismatch for weight"):
            ops.SubMConv3d(4, 16, 3).load_state_dict(self.of_spconv2(ops.SubMConv3d(5, 16, 3)))

    def test_a_shape_that_fits_both_warns_unless_something_tells(self):
        saved, loaded = ops.SubMConv3d(3, 3, 3), ops.SubMConv3d(3, 3, 3)

        def loads_right(state):
            loaded.reset_parameters()
            loaded.load_state_dict(state)
            return torch.equal(loaded.weight, saved.weight)

        with pytest.warns(UserWarning, match="weight has shape .* fits both .*sparse_weight_layout"):
            assert loads_right(dict(saved.state_dict()))
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert loads_right(saved.state_dict())
            assert loads_right(pickle.loads(pickle.dumps(copy.deepcopy(saved))).state_dict())
            assert loads_right(self.of_spconv2(saved, version=2))
            with ops.sparse_weight_layout("spconv2"):
                assert loads_right(self.of_spconv2(saved))
            with ops.sparse_weight_layout("mmcv"):
                assert loads_right(dict(saved.state_dict()))

    def test_mmengine_loads_and_saves_both(self):
        from mmengine.runner.checkpoint import get_state_dict, load_state_dict

        for channels in (3, 5):
            saved = ops.SubMConv3d(3, channels, 3)
            for state in (self.of_spconv2(saved, version=2), get_state_dict(saved)):
                loaded = ops.SubMConv3d(3, channels, 3)
                load_state_dict(loaded, state, strict=True)
                assert torch.equal(loaded.weight, saved.weight)
