"""What the samples leave out of the Triton pooling kernels."""

import contextlib
import random
from math import inf, nan
from unittest import mock

import pytest
import torch

import mmops
from mmops import ops
from mmops.backends import cuda
from mmops.testing import Make, assert_close
from mmops.testing.sample import inputs_of
from tests.cuda.device import on_cuda
from tests.cuda.kernels import kernel_of, triton_ops

OPS = ("roi_align", "deform_roi_pool", "roi_align_rotated", "roi_pool")
needs_compiler = pytest.mark.skipif(cuda.INTERPRETED, reason="TRITON_INTERPRET replaces the compiler")


@contextlib.contextmanager
def deterministic(on=True):
    torch.use_deterministic_algorithms(on)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def planar_maps(read_in_place):
    """Overrule the choice between reading NCHW maps where they lie, and transposing them."""
    worth = inf if read_in_place else -inf
    return mock.patch("mmops.backends.cuda._pooling.tiles.ELEMENTS_PER_LAUNCH", worth)


def random_rois(op, count, images, height, width):
    corners = (torch.rand(count, 2) * 1.4 - 0.3) * torch.tensor([width, height])
    sides = (torch.rand(count, 2) - 0.1) * torch.tensor([width + 1, height + 1])
    boxes = (
        [corners, sides, torch.randn(count, 1) * 3]
        if op == "roi_align_rotated"
        else [corners, corners + sides]
    )
    return torch.cat([torch.randint(images, (count, 1)), *boxes], dim=1)


def plain_call(op, input, rois, size):
    offset = [torch.zeros(len(rois), 2, size, size, device=rois.device)] * (op == "deform_roi_pool")
    return getattr(ops, op)(input, rois, *offset, size, 1.0)


# Each kind of call compiles kernels of its own, so there are few. The seed picks one, and draws the rest.
KINDS = (
    # Channels, dtype of the maps and of the RoIs, format, whether NCHW is read in place, deterministic.
    (1, torch.float64, torch.float32, torch.contiguous_format, True, True),
    (80, torch.float32, torch.float32, torch.contiguous_format, False, False),
    (20, torch.float16, torch.float64, torch.channels_last, False, True),
)


def drawn_call(op, seed, channels, dtype, rois_dtype, memory_format):
    """Return an op's arguments, on the host."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    images, height, width = draw.randint(1, 3), draw.randint(1, 8), draw.randint(1, 8)
    input = torch.randn(images, channels, height, width).to(dtype)
    input = input.contiguous(memory_format=memory_format)
    rois = random_rois(op, 4, images, height, width).to(rois_dtype)
    if seed % 2:
        rois[:, 1:5] = (rois[:, 1:5] * 2).round() / 2  # Samples on pixels and on the very border.
    rois[draw.randrange(4), draw.randrange(1, 5)] = draw.choice([nan, inf, -inf, 0, 3e38, -1e30])
    size = (draw.randint(1, 3), draw.randint(1, 2))
    scale, ratio, flag = draw.choice([1.0, 0.7]), draw.choice([0, 0, 1, 3]), draw.random() < 0.5
    if op == "roi_align":
        return input, rois, size, scale, ratio, "max" if seed % 9 in (0, 1) else "avg", flag
    if op == "deform_roi_pool":
        offset = torch.randn(4, 2, *size) * (seed % 2 == 0)
        offset[draw.randrange(4), draw.randrange(2), 0, 0] = draw.choice([nan, inf, 1e30])
        return input, rois, offset, size, scale, ratio, 0.2
    if op == "roi_align_rotated":
        return input, rois, size, scale, ratio, flag, draw.random() < 0.5
    return input, rois, size, scale


def with_gradients(op, args, device):
    args = [each.to(device).detach() if isinstance(each, torch.Tensor) else each for each in args]
    leaves = [args[at].requires_grad_() for at in triton_ops()[op].differentiable]
    output = getattr(ops, op)(*args)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
    return output, *torch.autograd.grad(output, leaves, upstream)


@pytest.mark.parametrize("op", OPS)
@on_cuda
def test_drawn_calls_match_the_reference(device, op, seeds=range(24)):
    for seed in seeds:
        *kind, read_in_place, exact = KINDS[seed % len(KINDS)]
        args = drawn_call(op, seed, *kind)
        with deterministic(exact), planar_maps(read_in_place):
            actual = with_gradients(op, args, device)
        with mmops.use_backend("reference"):
            expected = with_gradients(op, args, "cpu")
        for got, want in zip(actual, expected, strict=True):
            assert got.dtype == want.dtype
            assert_close(got, want, msg=lambda text, seed=seed: f"seed {seed}: {text}")


@pytest.mark.parametrize("op", OPS)
@on_cuda
def test_nchw_gives_the_same_read_in_place_or_transposed(device, op):
    """There are several tiles of bins and of channels either way, and the last of each is not full."""
    torch.manual_seed(0)
    input, rois = torch.randn(2, 80, 9, 11), random_rois(op, 17, 2, 9, 11)
    input[0, 3, 4, 4] = nan
    offset = [torch.randn(17, 2, 3, 5)] * (op == "deform_roi_pool")
    with mmops.use_backend("reference"):
        expected = with_gradients(op, (input, rois, *offset, (3, 5), 0.9), "cpu")
    for read_in_place in (True, False):
        with planar_maps(read_in_place):
            actual = with_gradients(op, (input, rois, *offset, (3, 5), 0.9), device)
        assert all(each.is_contiguous() for each in actual)
        assert_close(actual, expected)


@pytest.mark.parametrize("op", OPS)
@on_cuda
def test_a_bad_batch_index_is_a_nan_row_with_no_gradient(device, op):
    """The host's check is bypassed, as it is for tensors on a GPU."""
    sample = inputs_of(op).build_samples(Make(device, torch.float32))["bad batch index"]
    kernel = kernel_of(triton_ops()[op])
    args = triton_ops()[op].normalise(*sample.args)
    for bad in ([2, -1], [nan, -0.5], [inf, 3e9]):
        args[1][1:, 0] = torch.tensor(bad)
        output = kernel(*args)
        assert_close(output, sample.expected)
        for backward in kernel.backwards:
            needs = {"needs_grad": (True, True)} if backward.takes_needs_grad else {}
            gradients = backward.function(output, *args, **needs)
            grad_input, *others = gradients if needs else [gradients]
            assert_close(grad_input.sum((1, 2, 3)), torch.tensor([0.0, 12.0]))
            assert not any(each[1:].any() for each in others)


@pytest.mark.parametrize("op", OPS)
@on_cuda
def test_deterministic_gradients_ignore_the_order_of_additions(device, op):
    """Shuffling the RoIs reorders the additions, as a GPU's scheduler would."""
    torch.manual_seed(0)
    input = torch.randn(1, 3, 3, 3, device=device, requires_grad=True)
    rois, upstream = random_rois(op, 12, 1, 3, 3).to(device), torch.randn(12, 3, 2, 2, device=device)

    def gradient(order):
        return torch.autograd.grad(plain_call(op, input, rois[order], 2), input, upstream[order])[0]

    orders = torch.arange(12), torch.randperm(12)
    assert not torch.equal(*map(gradient, orders))
    with deterministic():
        assert torch.equal(*map(gradient, orders))


@on_cuda
def test_deterministic_gradients_of_any_size(device):
    input = torch.zeros(1, 1, 1, 4, device=device, requires_grad=True)
    rois = torch.tensor([[0.0, x, 0, x + 1, 1] for x in (0, 1, 2, 2, 3, 3)], device=device)
    for upstream, expected in (
        ([inf, nan, inf, -inf, 1, 2], [inf, nan, nan, 3]),
        ([0] * 6, [0.0] * 4),
        ([1e38] * 6, [1e38, 1e38, 2e38, 2e38]),
        ([1e-30] * 6, [1e-30, 1e-30, 2e-30, 2e-30]),
        ([1e-4, 1e6, 1, 1, 1, 1], [1e-4, 1e6, 2, 2]),
    ):
        upstream = torch.tensor(upstream, dtype=torch.float32, device=device).view(6, 1, 1, 1)
        with deterministic():
            (gradient,) = torch.autograd.grad(ops.roi_align(input, rois, 1), input, upstream)
        assert_close(gradient.flatten(), torch.tensor(expected), rtol=1e-6, atol=0)


@on_cuda
def test_a_nan_pixel_wins_a_maximum(device):
    input = torch.tensor([[[[1, 2, nan, 4, 5, 6, 7]]]], device=device)
    rois = torch.tensor([[0.0, 0, 0, 6, 1], [0, 4, 0, 6, 1]], device=device)
    assert_close(ops.roi_pool(input, rois, 1).flatten(), torch.tensor([nan, 7]))
    assert_close(ops.roi_align(input, rois, 1, pool_mode="max").flatten(), torch.tensor([nan, 6]))


@pytest.mark.parametrize("shape", [(5, 2**11, 2**14), (1, 5 * 2**11, 2**14)], ids=["images", "rows"])
@on_cuda
def test_the_far_end_of_more_than_2_to_the_31_elements(device, shape):
    """The host maps the 5 GB without touching them."""
    images, height, width = shape
    pixels = torch.empty(images, height, width, 16, dtype=torch.float16, device=device)
    assert pixels.numel() > 2**31
    pixels[-1, -8:, -8:] = 3
    upright = [[images - 1, width - 5.0, height - 5, width - 3, height - 3]]
    for op in OPS:
        rois = [[images - 1, width - 4.0, height - 4, 2, 2, 1]] if op == "roi_align_rotated" else upright
        output = plain_call(op, pixels.permute(0, 3, 1, 2), torch.tensor(rois, device=device), 1)
        assert_close(output, torch.full((1, 16, 1, 1), 3, dtype=torch.float16))


@on_cuda
def test_the_last_plane_of_more_than_2_to_the_31_elements(device):
    input = torch.empty(1, 80, 2**11, 2**14, dtype=torch.float16, device=device)
    input[..., -8:, -8:] = torch.arange(80, device=device)[:, None, None]
    rois = torch.tensor([[0, 2**14 - 5.0, 2**11 - 5, 2**14 - 3, 2**11 - 3]], device=device)
    assert ops.roi_align(input, rois, 1).flatten().tolist() == list(range(80))


@pytest.mark.parametrize(
    ("maps", "rois", "reason"),
    [
        ((1, 1, 1, 2**24 + 1), 1, "at most 16777216 pixels a side, got 1x16777217"),
        ((2, 1, 2**15, 2**15), 1, "pixels or bins for each channel, got 2147483648"),
        ((1, 1, 1, 1), 2**29, "pixels or bins for each channel, got 2147483648"),
    ],
)
def test_what_32_bits_cannot_count_is_refused(maps, rois, reason):
    tensors = torch.empty(maps, device="meta"), torch.empty(rois, 5, device="meta")
    assert reason in kernel_of(triton_ops()["roi_pool"]).unsupported(*tensors, [2, 2], 1.0)


def launched(op, images, height, width, count, size=7, channels=256):
    from tests.cuda.compiler import variants_of_call

    input = torch.empty(images, channels, height, width, device="meta")
    rois = torch.empty(count, 6 if op == "roi_align_rotated" else 5, device="meta")
    offset = [torch.empty(count, 2, size, size, device="meta")] * (op == "deform_roi_pool")
    return variants_of_call(
        triton_ops()[op], triton_ops()[op].normalise(input, rois, *offset, size, 1 / size)
    )


@needs_compiler
@pytest.mark.parametrize("op", OPS)
def test_new_sizes_compile_nothing(op):
    """Beyond one set of kernels for many RoIs, and one for few."""
    compiled = {*launched(op, 2, 100, 167, 1000), *launched(op, 2, 100, 167, 3)}
    for sizes in ((1, 16, 32, 1), (16, 1, 9, 16, 4), (8, 2000, 2000, 2**20, 14)):
        assert set(launched(op, *sizes)) <= compiled


@needs_compiler
@pytest.mark.parametrize("op", OPS)
def test_a_mask_head_is_one_launch_each_way_and_a_box_head_transposes(op):
    def names(*sizes):
        return [each.function.__name__ for each in launched(op, *sizes)]

    backward = ["_spread_gradient", "_offset_gradient"][: 1 + (op == "deform_roi_pool")]
    assert names(2, 200, 336, 100, 14) == ["_pool", *backward * 2]  # Fast, and deterministic.
    assert names(2, 100, 168, 1024, 7)[:2] == ["_transpose_matrices", "_pool"]


@needs_compiler
@pytest.mark.parametrize("op", OPS)
def test_memory_is_reached_as_designed(op):
    """Wide loads, atomics that a warp makes side by side, and no barrier in a backward's loops."""
    by_name = {each.function.__name__: each for each in reversed(launched(op, 2, 100, 168, 1024))}
    forward, backward = (by_name[name].compile(90) for name in ("_pool", "_spread_gradient"))
    assert "ld.global.v4" in forward.asm["ptx"]
    assert "relaxed.add.f32" in backward.asm["ptx"]
    assert "bar.sync" not in backward.asm["ptx"]
