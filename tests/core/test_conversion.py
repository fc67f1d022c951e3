"""The dispatcher fits arguments to what a kernel declared, and results and gradients to the caller.

Trips through the host need a second device: see tests/mlu/simulated/test_host_trips.py.
"""

import contextlib

import pytest
import torch
from torch import bfloat16, channels_last, contiguous_format, float16, float32, float64

import mmops
from mmops.backends.reference.deform_roi_pool import deform_roi_pool as reference
from mmops.ops import batched_nms, deform_roi_pool, nms
from mmops.testing import assert_close, temporary_backend


def arguments(dtype=float32, coordinates=float32, memory_format=contiguous_format):
    generator = torch.Generator().manual_seed(0)
    input = torch.randn(2, 3, 6, 5, generator=generator).to(dtype, memory_format=memory_format)
    offset = torch.randn(1, 2, 2, 2, generator=generator).to(coordinates)
    rois = torch.tensor([[1, 0.5, 1, 4, 5]], dtype=coordinates)
    return input.requires_grad_(), rois, offset.requires_grad_(), 2


@contextlib.contextmanager
def spy(op="deform_roi_pool", forward=reference, backward=None, **declared):
    """Pin a backend that yields the arguments of each call of its kernel and of its backward."""
    backend, calls = mmops.Backend("spy", "cpu", priority=1), []

    def recording(function):
        return lambda *args: calls.append(args) or function(*args)

    kernel = backend.kernel(op, **declared)(recording(forward))
    if backward:
        kernel.backward()(recording(backward))
    with temporary_backend(backend), mmops.use_backend("spy"):
        yield calls


def constant_gradients(grad_output, input, rois, offset, *options):
    return torch.full_like(input, 2), torch.full_like(offset, 3)


@pytest.mark.parametrize("memory_format", [contiguous_format, channels_last])
def test_what_fits_is_not_copied(memory_format):
    args, made = arguments(memory_format=memory_format), []

    def forward(*args):
        made.append(reference(*args).contiguous(memory_format=memory_format))
        return made[0]

    with spy(forward=forward, dtypes=float32, memory_format=memory_format) as calls:
        assert mmops.explain("deform_roi_pool", *args).conversions == []
        result = deform_roi_pool(*args)
    assert [each.data_ptr() for each in calls[0][:3]] == [each.data_ptr() for each in args[:3]]
    assert result.data_ptr() == made[0].data_ptr()


@pytest.mark.parametrize(
    ("given", "declared", "downcast", "received"),
    [
        (float16, (float32,), False, float32),
        (float16, (float64, float32), False, float32),
        (float16, (float32, float16), False, float16),
        (bfloat16, (float16, float32), False, float32),
        (float32, (float16, float64), True, float64),
        (float64, (float16, float32), True, float32),
        (float32, (float16,), True, float16),
        (bfloat16, None, False, bfloat16),
    ],
)
def test_features_take_the_nearest_declared_dtype_and_come_back(given, declared, downcast, received):
    args = arguments(given)
    with spy(backward=constant_gradients, dtypes=declared, downcast=downcast) as calls:
        result = deform_roi_pool(*args)
        result.sum().backward()
    assert [each.dtype for each in calls[0][:3]] == [received, float32, float32]
    assert [each.dtype for each in calls[1][:4]] == [received, received, float32, float32]
    expected = reference(args[0].to(received), *args[1:3], (2, 2), 1.0, 0, 0.1).to(given)
    assert_close([result, args[0].grad], [expected, torch.full_like(args[0], 2)], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("features", "coordinates", "declared", "reason"),
    [
        (float64, float32, (float32,), "takes float32, and input needs float64"),
        (float32, float32, (float16, bfloat16), "input needs float32"),
        (bfloat16, float32, (float16,), "input needs bfloat16"),
        (float32, float64, (float32,), "rois needs float64"),
    ],
)
def test_nothing_is_narrowed_unasked(features, coordinates, declared, reason):
    with spy(dtypes=declared) as calls, pytest.raises(mmops.NoKernelError, match=reason):
        deform_roi_pool(*arguments(features, coordinates))
    assert calls == []


@pytest.mark.parametrize("given", [float16, bfloat16, float32, float64])
def test_coordinates_are_float32_even_for_a_half_kernel(given):
    args = arguments(float16, given)
    with spy(backward=constant_gradients, dtypes=float16, downcast=True) as calls:
        deform_roi_pool(*args).sum().backward()
    assert [each.dtype for each in calls[0][:3]] == [float16, float32, float32]
    assert_close(args[2].grad, torch.full_like(args[2], 3))


@pytest.mark.parametrize(
    ("dtype", "label"), [(torch.int64, 2**40 + 1), (torch.int32, -7), (torch.uint8, 255)]
)
def test_indices_come_as_int64_with_their_values(dtype, label):
    boxes, scores = torch.ones(1, 4, dtype=float16), torch.ones(1, dtype=float64)
    with spy("batched_nms", lambda *_: torch.tensor([0]), dtypes=(float16, float32), downcast=True) as calls:
        batched_nms(boxes, scores, torch.tensor([label], dtype=dtype), {"iou_threshold": 0.5})
    assert [each.dtype for each in calls[0][:3]] == [float32, float32, torch.int64]
    assert calls[0][2].item() == label


@pytest.mark.parametrize("given", [contiguous_format, channels_last])
@pytest.mark.parametrize("declared", [contiguous_format, channels_last])
@pytest.mark.parametrize("dtype", [float32, float16])
def test_memory_format_goes_there_and_back(given, declared, dtype):
    input, rois, offset, size = arguments(dtype, memory_format=given)
    strided = offset.detach().contiguous(memory_format=channels_last).requires_grad_()
    with spy(backward=constant_gradients, dtypes=float32, memory_format=declared) as calls:
        result = deform_roi_pool(input, rois, strided, size)
        gradients = torch.autograd.grad(result.sum(), [input, strided])
    for feature in (calls[0][0], *calls[1][:2]):
        assert feature.is_contiguous(memory_format=declared)
    assert calls[0][2].is_contiguous()
    assert result.is_contiguous(memory_format=given)
    assert [each.stride() for each in gradients] == [input.stride(), strided.stride()]
    assert_close(result, reference(input, rois, offset, (2, 2), 1.0, 0, 0.1))


def test_of_several_formats_any_passes_and_the_first_is_made():
    input, *rest = arguments()
    with spy(memory_format=(channels_last, contiguous_format)) as calls:
        deform_roi_pool(input, *rest)
        deform_roi_pool(input[..., ::2], *rest)
    assert calls[0][0].data_ptr() == input.data_ptr()
    assert calls[1][0].is_contiguous(memory_format=channels_last)


def test_preserve_format_passes_any_strides():
    input, *rest = arguments()
    with spy(memory_format=torch.preserve_format) as calls:
        deform_roi_pool(input[..., ::2], *rest)
    assert calls[0][0].stride() == (90, 30, 5, 2)


def test_a_kernel_without_a_backward_gets_the_references():
    args = arguments(float16, memory_format=channels_last)
    with spy(forward=lambda *args: reference(*args).detach(), dtypes=float32):
        gradients = torch.autograd.grad(deform_roi_pool(*args).sum(), [args[0], args[2]])
    expected = torch.autograd.grad(reference(*args[:3], (2, 2), 1.0, 0, 0.1).sum(), [args[0], args[2]])
    assert_close(gradients, expected)


def test_unsupported_sees_the_arguments_before_any_copy():
    args, seen = arguments(float16), []
    declared = {"dtypes": float32, "unsupported": lambda input, *_: seen.append(input.dtype) or "not today"}
    with spy(**declared), pytest.raises(mmops.NoKernelError, match="spy: not today"):
        deform_roi_pool(*args)
    assert seen == [float16]


def test_explain_prints_each_conversion_and_runs_nothing():
    with spy(dtypes=float32, memory_format=channels_last) as calls:
        text = str(mmops.explain("deform_roi_pool", *arguments(float16, float16)))
    assert calls == []
    assert text.splitlines() == [
        "deform_roi_pool -> spy",
        "  convert input: float16 -> float32",
        "  convert input: strides (90, 30, 5, 1) -> channels_last",
        "  convert rois: float16 -> float32",
        "  convert offset: float16 -> float32",
        "  convert result: float32 -> float16",
    ]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda out: out.permute(0, 2, 3, 1), r"shape \(1, 3, 2, 2\), got \(1, 2, 2, 3\)"),
        (lambda out: out[0], r"shape \(1, 3, 2, 2\), got \(3, 2, 2\)"),
        (lambda out: out.double(), "dtype torch.float32, got torch.float64"),
        (lambda out: out.to("meta"), "a tensor on device cpu, got meta"),
        (lambda out: None, "a tensor, got NoneType"),
        (lambda out: (out,), "a tensor, got tuple"),
    ],
)
def test_a_wrong_result_names_the_backend(spoil, message):
    expected = f"backend 'spy': its deform_roi_pool kernel must return {message}"
    with (
        spy(forward=lambda *args: spoil(reference(*args))),
        pytest.raises(mmops.KernelResultError, match=expected),
    ):
        deform_roi_pool(*arguments())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda input, offset: (offset, input), r"for input, must return shape \(2, 3, 6, 5\)"),
        (lambda input, offset: (input, offset.half()), "for offset, must return dtype torch.float32"),
        (lambda input, offset: (input.to("meta"), offset), "on device cpu, got meta"),
        (lambda input, offset: input, "for offset, must return a tensor, got NoneType"),
        (lambda input, offset: [input] * 4, "a tuple of 2, got 4 values"),
    ],
)
def test_a_wrong_gradient_names_the_backend(spoil, message):
    with spy(backward=lambda *args: spoil(*constant_gradients(*args))):
        result = deform_roi_pool(*arguments())
        with pytest.raises(mmops.KernelResultError, match=f"'spy': its deform_roi_pool backward.*{message}"):
            result.sum().backward()


@pytest.mark.parametrize(
    ("kept", "message"),
    [(torch.zeros(1, dtype=torch.int32), "dtype torch.int64"), (torch.zeros(1, 1).long(), r"shape \(any,\)")],
)
def test_a_result_of_unknown_size_is_checked_too(kept, message):
    with spy("nms", lambda *_: kept), pytest.raises(mmops.KernelResultError, match=message):
        nms(torch.ones(1, 4), torch.ones(1), 0.5)


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"dtypes": ()}, "dtypes must be"),
        ({"dtypes": ["float32"]}, "dtypes must be"),
        ({"memory_format": "NHWC"}, "memory_format must be"),
        ({"device": "cuda"}, "device must be 'cpu'"),
    ],
)
def test_a_wrong_declaration_raises_at_once(declared, message):
    with pytest.raises(ValueError, match=message):
        mmops.Backend("spy", "cpu").kernel("nms", **declared)
