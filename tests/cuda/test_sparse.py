"""The sparse layers' Triton kernels, beyond the conformance suite."""

import random

import pytest
import torch

import mmops
from mmops import ops
from mmops.testing import assert_close
from tests.cuda.device import on_cuda
from tests.cuda.kernels import triton_ops
from tests.ops.sparse_layers import cloud

# isort: split
from tests.cuda.compiler import resources, variants_of_call  # It needs Triton, so it follows the skip.


@pytest.mark.parametrize("kind", ["regular", "submanifold", "transposed"])
@on_cuda
def test_random_rulebooks_are_the_references(device, kind):
    for seed in range(25):
        draw = random.Random(seed)
        axes = draw.randint(1, 4)
        kernel, stride, padding, dilation, extra = (
            [draw.randint(low, high) for _ in range(axes)]
            for low, high in [(1, 4 if axes < 3 else 2), (1, 3), (0, 2), (1, 2), (0, 1)]
        )
        shape = [draw.randint(7, 9) for _ in range(axes)]
        sites = cloud(draw.choice([1, 40, 300]), 1, shape).indices
        options = 2, shape, kernel, stride, padding, dilation, extra, kind
        with mmops.use_backend("reference"):
            expected = ops.sparse_rulebook(sites, *options)
        assert_close(ops.sparse_rulebook(sites.to(device), *options), expected)


@on_cuda
def test_bad_sites_raise_if_the_host_waits_anyway_and_else_give_nan(device):
    sites = torch.tensor([[0, 1, 1], [0, 1, 2], [0, 1, 1], [0, 5, 0], [1, 0, 0], [0, -1, 0], [0, 2**32, 1]])
    with pytest.raises(ValueError, match=r"row 2 of indices, \[0, 1, 1\], repeats row 0"):
        ops.sparse_rulebook(sites[:3].to(device), 1, [5, 5], stride=2)
    _, *tables = ops.sparse_rulebook(sites.to(device), 1, [5, 5], kind="submanifold")
    features = torch.arange(1.0, 8, device=device)[:, None].expand(-1, 3)
    output = ops.sparse_convolution(features, torch.ones(9, 3, 5, device=device), *tables)
    assert_close(output[:, 0], torch.tensor([9, 9, *[torch.nan] * 5]))


@on_cuda
def test_float32_follows_torchs_tf32_setting(device):
    features = torch.full((1, 16), 1 + 2**-15, device=device, requires_grad=True)
    weight = torch.eye(16, device=device)[None].requires_grad_()
    link = torch.zeros(1, 1, dtype=torch.int32, device=device)

    def corners():
        output = ops.sparse_convolution(features, weight, link, link)
        gradients = torch.autograd.grad(output, [features, weight], features.detach())
        return [each.flatten()[0].item() for each in (output, *gradients)]

    assert corners() == [1 + 2**-15, 1 + 2**-15, 1 + 2**-14]
    torch.set_float32_matmul_precision("high")
    try:
        assert corners() == [1, 1, 1]
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@on_cuda
def test_a_u_net_gives_the_references_results_with_the_same_bits_twice(device, dtype):
    x = cloud(150, 16, [6, 8, 8], device=device)
    network = ops.SparseSequential(
        ops.SubMConv3d(16, 16, 3, indice_key="subm"),
        ops.SparseConv3d(16, 16, 3, 2, 1, indice_key="down"),
        ops.SparseInverseConv3d(16, 16, 3, "down"),
    ).to(device)

    def outcome():
        with torch.autocast(device.type, torch.float16, enabled=dtype == torch.float16):
            y = network(ops.SparseConvTensor(x.features, x.indices, x.spatial_shape, 2)).features
        gradients = torch.autograd.grad(y, [x.features, *network.parameters()], torch.ones_like(y))
        return [y, *[each.to(dtype) for each in gradients]]

    first = outcome()
    assert first[0].dtype == dtype
    assert_close(outcome(), first, rtol=0, atol=0)
    with mmops.use_backend("reference"):
        assert_close(first, outcome())


@pytest.mark.parametrize("arithmetic", ["highest", "high", "bfloat16"])
def test_the_tiles_of_a_wide_layer_do_not_spill(arithmetic):
    """No benchmark reaches this op before the rulebook's, so the generic test sees only narrow samples."""
    dtype = torch.bfloat16 if arithmetic == "bfloat16" else torch.float32
    tables = [torch.zeros(27, 1000, dtype=torch.int32)] * 2
    args = torch.empty(1000, 128, dtype=dtype), torch.empty(27, 128, 128, dtype=dtype), *tables
    torch.set_float32_matmul_precision("high" if arithmetic == "high" else "highest")
    try:
        variants = set(variants_of_call(triton_ops()["sparse_convolution"], args))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert len(variants) == 2
    for variant in variants:
        compiled = variant.compile(80)
        used = resources(compiled)
        assert used["STACK"] + used["LOCAL"] == 0, f"{variant} spills: {used}"
        assert ("mma.sync" in compiled.asm["ptx"]) == (arithmetic != "highest")
        assert "ld.global.v4" in compiled.asm["ptx"]
