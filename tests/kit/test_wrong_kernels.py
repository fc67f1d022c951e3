"""The conformance suite notices each kind of fault that a port of a kernel has had."""

import itertools
import re

import pytest
import torch

import mmops
from mmops.backends.reference.deform_roi_pool import deform_roi_pool as reference
from mmops.backends.reference.nms import nms as reference_nms
from mmops.cli import main
from mmops.testing import conformance, temporary_backend

_calls = itertools.count()


def swaps_x_and_y(input, rois, offset, *options):
    return reference(input, rois, None if offset is None else offset.flip(1), *options)


def reads_an_absent_offset(input, rois, offset, size, *options):
    stale = rois.new_full((len(rois), 2, *size), 0.25)
    return reference(input, rois, stale if offset is None else offset, size, *options)


def needs_an_offset(input, rois, offset, *options):
    return reference(input, rois, offset.contiguous(), *options)


def ignores_strides(input, *rest):
    if input.is_contiguous(memory_format=torch.channels_last):  # A sample has these, so `values` would tell.
        return reference(input, *rest)
    return reference(input.as_strided(input.shape, torch.empty(input.shape).stride()), *rest)


def ignores_the_batch_index(input, rois, *rest):
    return reference(input, rois * rois.new_tensor([0, 1, 1, 1, 1]), *rest)


def scales_rois_in_place(input, rois, offset, size, scale, *options):
    rois.data[:, 1:] *= scale
    return reference(input, rois, offset, size, 1.0, *options)


def hides_nan(*args):
    return reference(*args).nan_to_num()


def drops_the_last_channel_tile(*args):
    return reference(*args).index_fill(1, torch.arange(args[0].shape[1])[128:], 0)


def wavers(*args):
    return reference(*args) * (1 + next(_calls) % 3 * 2e-7)


def failures(op, forward, backward=None, **declared):
    backend = mmops.Backend("port", "cpu")
    kernel = backend.kernel(op, dtypes=torch.float32, **declared)(forward)
    if backward:
        kernel.backward(deterministic=True)(backward)
    with temporary_backend(backend):
        for case in conformance.cases(["port"], [op]):
            try:
                if case.dtype == torch.float32:
                    case.run()
            except AssertionError as error:
                return f"{case.check.__name__}: {error}"
    return None


def test_a_right_kernel_passes():
    assert failures("deform_roi_pool", reference.function, memory_format=torch.preserve_format) is None


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (swaps_x_and_y, "values: sample 'offset': result"),
        (reads_an_absent_offset, "values: sample 'no offset': result"),
        (needs_an_offset, "values: sample 'no offset': AttributeError"),
        (ignores_strides, "strides: sample 'offset': result"),
        (ignores_the_batch_index, "values: sample 'offset': result"),
        (scales_rois_in_place, "values: sample 'scaled, fixed ratio': an input changed"),
        (hides_nan, "values: sample 'RoIs not finite'"),
        (drops_the_last_channel_tile, "values: sample 'many channels'"),
        (wavers, "determinism: sample 'offset'"),
    ],
)
def test_a_wrong_forward_fails(kernel, message):
    assert failures("deform_roi_pool", kernel, memory_format=torch.preserve_format).startswith(message)


@pytest.mark.parametrize(
    ("spoil_upstream", "spoil_offset", "message"),
    [
        (torch.clone, lambda grad: grad * 0.99, "values: sample 'offset': gradient"),
        (torch.clone, lambda grad: grad.flip(1), "values: sample 'offset': gradient"),
        (torch.ones_like, torch.clone, "values: sample 'offset': gradient"),
        (
            lambda up: up.as_strided(up.shape, torch.empty(up.shape).stride()),
            torch.clone,
            "strides: .* gradient",
        ),
    ],
)
def test_a_wrong_gradient_fails(spoil_upstream, spoil_offset, message):
    def backward(grad_output, input, rois, offset, *options):
        needed = [True, offset is not None]
        args = (spoil_upstream(grad_output), input, rois, offset, *options, needed, "reference")
        grads = torch.ops.mmops.deform_roi_pool_backward(*args)
        return grads[0], None if offset is None else spoil_offset(grads[1])

    found = failures("deform_roi_pool", reference.function, backward, memory_format=torch.preserve_format)
    assert re.match(message, found)


def test_nms_that_breaks_ties_the_other_way_fails():
    def kernel(boxes, scores, *options):
        return len(boxes) - 1 - reference_nms(boxes.flip(0), scores.flip(0), *options)

    assert failures("nms", kernel).startswith("values")


_buffer = torch.empty(10_000, dtype=torch.int64)


def reuses_a_buffer(*args):
    kept = reference_nms(*args)
    return _buffer[: len(kept)].copy_(kept)


def rounds_scores(boxes, scores, *options):
    return reference_nms(boxes, scores.half().float(), *options)


def stops_at_256(boxes, scores, *options):
    return reference_nms(boxes[:256], scores[:256], *options)


def goes_through_numpy(boxes, scores, *options):
    return reference_nms(torch.from_numpy(boxes.numpy()), scores, *options)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (reuses_a_buffer, "aliasing: "),
        (rounds_scores, "values: sample 'close scores'"),
        (stops_at_256, "values: sample 'thousands of boxes'"),
        (goes_through_numpy, "storage: sample 'crowd': the storage of an input"),
    ],
)
def test_nms_that_is_right_on_small_inputs_one_at_a_time_fails(kernel, message):
    assert failures("nms", kernel).startswith(message)


def check(capsys, backend, *args):
    with temporary_backend(backend):
        status = main(["check", backend.name.upper(), *args])
    return status, re.sub(" +", " ", capsys.readouterr().out)


def test_check_prints_a_table(capsys):
    backend = mmops.Backend("port", "cpu")
    backend.kernel("nms", dtypes=torch.float32)(reference_nms.function)
    status, text = check(capsys, backend, "nms", "roi_align")
    assert status == 0
    assert "op float32 float64 float16 bfloat16\nnms passed not provided passed passed\n" in text
    assert "roi_align not provided not provided not provided not provided" in text
    assert "takes float32, and boxes needs float64: nms" in text


def test_check_fails_and_names_the_sample(capsys):
    backend = mmops.Backend("port", "cpu")
    backend.kernel("nms", dtypes=torch.float32)(lambda *args: reference_nms(*args)[1:])
    status, text = check(capsys, backend, "nms")
    assert status == 1
    assert "FAILED nms-port-cpu-float32-values\n sample 'crowd'" in text
    assert "nms failed not provided failed failed" in text


@pytest.mark.parametrize(
    ("options", "declared", "reason"),
    [
        ({}, {"unsupported": lambda *_: "not today"}, "not today"),
        ({}, {"dtypes": torch.uint8}, "takes uint8"),
        ({"unavailable": lambda: "no driver"}, {}, "no driver"),
        ({"device_type": "npu"}, {}, "torch finds no npu device"),
    ],
)
def test_check_fails_when_nothing_ran(capsys, options, declared, reason):
    backend = mmops.Backend("port", **{"device_type": "cpu", **options})
    backend.kernel("deform_roi_pool", **declared)(reference.function)
    status, text = check(capsys, backend, "deform_roi_pool")
    assert status == 1
    assert reason in text
    assert "0 passed" in text
    assert "Nothing ran on backend 'port'" in text


def test_check_fails_when_kernels_do_not_import(capsys):
    with pytest.warns(UserWarning, match="'port' is unavailable"):
        status, text = check(capsys, mmops.Backend("port", "cpu", kernels="no_such_module"), "nms")
    assert status == 1
    assert "importing no_such_module raised ModuleNotFoundError" in text
    assert "nms failed" in text


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["acne"], "unknown backend 'acne'; the backends are: .*reference"),
        (["reference", "mns"], "unknown op 'mns'; the ops are: .*nms"),
        (["cpu", "--device", "cuda:0"], "device must be one of cpu for 'cpu', got 'cuda:0'"),
    ],
)
def test_check_explains_a_wrong_command_line(capsys, args, message):
    with pytest.raises(SystemExit, match="2"):
        main(["check", *args])
    assert re.search(message, capsys.readouterr().err)
