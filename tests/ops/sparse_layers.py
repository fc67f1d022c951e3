"""Random sparse layers, and the dense torch calls that they must equal."""

import math
import random

import torch
from torch import nn
from torch.nn import functional as F

from mmops import ops
from mmops.testing import assert_close

KINDS = ["SubMConv", "SparseConv", "SparseConvTranspose", "SparseInverseConv", "SparseMaxPool"]


def cloud(count, channels, shape, batch_size=2, dtype=torch.float32, device="cpu"):
    sizes = (batch_size, *shape)
    cells = torch.randperm(math.prod(sizes))[:count]
    indices = torch.stack([cells // math.prod(sizes[at + 1 :]) % size for at, size in enumerate(sizes)], 1)
    features = torch.randn(len(indices), channels, dtype=dtype).to(device).requires_grad_()
    return ops.SparseConvTensor(features, indices.int().to(device), shape, batch_size)


def backbone(channels=4):
    """A small U-Net with every kind of convolution, keyed as MMDetection3D's are."""

    def block(conv):
        return ops.SparseSequential(conv, nn.BatchNorm1d(conv.out_channels), nn.ReLU(inplace=True))

    return ops.SparseSequential(
        block(ops.SubMConv3d(channels, 16, 3, bias=False, indice_key="subm1")),
        block(ops.SparseConv3d(16, 32, 3, 2, 1, bias=False, indice_key="down")),
        block(ops.SubMConv3d(32, 32, 3, indice_key="subm2")),
        block(ops.SparseInverseConv3d(32, 16, 3, indice_key="down", bias=False)),
        ops.SubMConv3d(16, 8, 3, indice_key="subm1"),
        ops.SparseMaxPool3d(2, 2),
    )


def _grid(x, values):
    """`dense()`, by other means."""
    grid = values.new_zeros(x.batch_size, *x.spatial_shape, values.shape[1])
    return grid.index_put(x.indices.long().unbind(1), values).movedim(-1, 1)


def _dense_conv(grid, weight, layer, transposed=False, **options):
    axes = layer.ndim
    if transposed:  # (*kernel, in / groups, out) to (in, out / groups, *kernel)
        weight = weight.unflatten(-1, (layer.groups, -1)).transpose(-2, -3).flatten(-3, -2)
        convolve, weight = getattr(F, f"conv_transpose{axes}d"), weight.movedim((-2, -1), (0, 1))
    else:
        convolve, weight = getattr(F, f"conv{axes}d"), weight.movedim((-1, -2), (0, 1))
    return convolve(grid.contiguous(), weight.contiguous(), groups=layer.groups, **options)


def _padded(grid, before, after, value=0.0):
    return F.pad(
        grid, [n for pair in reversed(list(zip(before, after, strict=True))) for n in pair], value=value
    )


def check_against_dense(kind, seed, device="cpu", dtype=torch.float64):
    draw = random.Random(f"{kind}{seed}")
    torch.manual_seed(seed)
    axes = draw.choice([2, 3])
    kernel, stride, dilation = ([draw.randint(1, most) for _ in range(axes)] for most in (3, 3, 2))
    kernel[draw.randrange(axes)] = draw.randint(2, 4)
    padding = [draw.randint(0, 2) for _ in range(axes)]
    shape = [
        (k - 1) * d + draw.randint(1, 4) + 2 * p for k, d, p in zip(kernel, dilation, padding, strict=True)
    ]
    groups = draw.choice([1, 1, 2])
    inputs, outputs = groups * draw.choice([1, 3, 8, 17]), groups * draw.choice([1, 5, 16, 19])
    x = cloud(draw.choice([1, 7, 60]), inputs, shape, draw.randint(1, 3), dtype, device)
    steps = {"stride": stride, "padding": padding, "dilation": dilation}
    make = getattr(ops, f"{kind}{axes}d")
    if kind == "SparseMaxPool":
        layer = make(kernel, **steps)
    elif kind == "SparseInverseConv":
        first, down = (
            x,
            getattr(ops, f"SparseConv{axes}d")(inputs, inputs, kernel, **steps, indice_key="down"),
        )
        x = down.to(device, dtype)(x)
        x.features = x.features.detach().requires_grad_()
        layer = make(inputs, outputs, kernel, "down")
    else:
        layer = make(inputs, outputs, kernel, **steps, groups=groups, bias=seed % 2 == 0)
    y = layer.to(device, dtype)(x)

    leaves = [x.features, *layer.parameters()]
    features, *parameters = wide = [each.detach().cpu().double().requires_grad_() for each in leaves]
    x.indices, found = x.indices.cpu(), y.indices.cpu()
    grid, active = _grid(x, features), _grid(x, torch.ones(len(features), 1, dtype=torch.float64))
    ones = active.new_ones(1, 1, *kernel)
    if kind == "SparseMaxPool":
        lowest = _padded(grid.where(active > 0, -math.inf), padding, padding, -math.inf)
        dense = getattr(F, f"max_pool{axes}d")(lowest, kernel, stride, 0, dilation)
    elif kind == "SubMConv":
        before = [k // 2 * d for k, d in zip(kernel, dilation, strict=True)]
        after = [(k - 1) // 2 * d for k, d in zip(kernel, dilation, strict=True)]
        dense = _dense_conv(_padded(grid, before, after), parameters[0], layer, dilation=dilation)
    elif kind == "SparseInverseConv":
        dense = _dense_conv(grid, parameters[0], layer, True, stride=stride, dilation=dilation)
        cuts = [n + p - size for n, p, size in zip(shape, padding, dense.shape[2:], strict=True)]
        dense = _padded(dense, [-p for p in padding], cuts)
    else:
        dense = _dense_conv(grid, parameters[0], layer, kind == "SparseConvTranspose", **steps)
    if kind in ("SubMConv", "SparseInverseConv"):
        sites = (x if kind == "SubMConv" else first).indices.cpu()
    else:
        reach = getattr(F, f"conv_transpose{axes}d" if kind == "SparseConvTranspose" else f"conv{axes}d")
        sites = reach(active, ones, **steps)[:, 0].nonzero().int()
    expected = dense.movedim(1, -1)[sites.long().unbind(1)] + (parameters[1] if len(parameters) == 2 else 0)

    assert y.spatial_shape == list(dense.shape[2:])
    assert_close(found, sites)
    assert y.features.dtype == dtype
    assert_close(y.features, expected, check_dtype=False)
    upstream = torch.randint(-8, 9, expected.shape) / 4
    assert_close(
        torch.autograd.grad(y.features, leaves, upstream.to(device, dtype)),
        torch.autograd.grad(expected, wide, upstream.double()),
        check_dtype=False,
    )
