"""No op stops a storage from being resized, which FSDP does to every parameter."""

import copy
import gc

import numpy as np
import pytest
import torch
import torch.distributed as dist

import mmops
from mmops._core.registry import get_backend, get_op
from mmops.backends.cpu._runtime.memory import as_array, flat, to_tensor
from mmops.ops import DeformConv2d, ssd_random_crop
from mmops.testing import assert_close, calls
from mmops.testing.sample import Make, inputs_of
from tests.versions import needs_torch


@pytest.mark.parametrize("name", list(filter(get_backend("cpu").find_kernel, mmops.list_ops())))
def test_inputs_results_and_gradients_stay_resizable(name):
    inputs = inputs_of(name)
    for sample in inputs.build_samples(Make("cpu", inputs.dtypes[0])).values():
        if not (sample.host_raises or sample.large):
            sample = calls.restrided(sample, torch.clone)
            outcome = calls.run(get_op(name), "cpu", sample)
            tensors = calls.tensors_in((sample.args, sample.kwargs, outcome.result, outcome.gradients))
            assert all(each.untyped_storage().resizable() for each in tensors), sample.name


def test_float64_boxes_of_a_crop_stay_resizable():
    boxes = torch.tensor([[0.1, 0.1, 0.9, 0.9]], dtype=torch.float64)
    cropped = ssd_random_crop(torch.zeros(8, 8, 3), boxes, torch.tensor([1]))
    assert all(each.untyped_storage().resizable() for each in (boxes, *cropped))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x[1:],
        lambda x: x[:, :0],
        lambda x: x[..., ::2],
        lambda x: x[0, 0, 0, 1],
        lambda x: x[:1].expand_as(x),
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x.requires_grad_(),
        lambda x: torch.complex(x, x).conj().imag,
        lambda x: x > 0,
    ],
)
def test_arrays_are_those_of_numpy(view):
    tensor = view(torch.randn(2, 3, 4, 5))
    shaped, line = as_array(tensor), flat(tensor)
    assert tensor.untyped_storage().resizable()
    expected = tensor.numpy(force=True)
    assert np.array_equal(shaped, expected) and np.array_equal(line, expected.ravel("K"))
    assert shaped.dtype == line.dtype == expected.dtype


def test_an_array_shares_the_tensors_memory_and_keeps_it_alive():
    tensor = torch.zeros(1 << 20)
    array = flat(tensor)[5:]
    array[0] = 7
    assert tensor[5] == 7
    del tensor
    gc.collect()
    torch.ones(1 << 20)
    assert array.sum() == 7 and to_tensor(array).untyped_storage().resizable()


def test_a_freed_storage_is_refused():
    tensor = torch.zeros(3)
    tensor.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="has no memory"):
        flat(tensor)


@pytest.fixture
def mesh():
    from torch.distributed.device_mesh import init_device_mesh

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


@needs_torch("2.6", "fully_shard on the CPU")
@pytest.mark.skipif(not dist.is_available(), reason="this torch has no torch.distributed")
def test_a_fully_sharded_convolution_trains_as_a_plain_one_does(mesh):
    from torch.distributed.fsdp import fully_shard

    plain = DeformConv2d(4, 6, 3, padding=1)
    sharded = fully_shard(copy.deepcopy(plain), mesh=mesh, reshard_after_forward=True)
    input, offset = torch.randn(2, 4, 6, 6), torch.randn(2, 18, 6, 6)
    for layer in (plain, sharded):
        optimizer = torch.optim.SGD(layer.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            layer(input, offset).square().mean().backward()
            optimizer.step()
    assert_close(sharded.weight.full_tensor(), plain.weight)
