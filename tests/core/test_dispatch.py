"""Registration, priorities, pins and the fallback policy."""

import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import mmops
from mmops.ops import batched_nms, deform_roi_pool, nms, roi_align
from mmops.testing import assert_close, temporary_backend

INPUT, ROIS = torch.arange(32.0).view(1, 2, 4, 4), torch.tensor([[0.0, 0, 0, 3, 3]])


def marking(name, mark, priority=10, **declared):
    """A backend whose roi_align, and its gradient, are `mark` everywhere."""
    backend = mmops.Backend(name, device_type="cpu", priority=priority)

    @backend.kernel("roi_align", **declared)
    def kernel(input, rois, size, *options):
        return input.new_full((len(rois), input.shape[1], *size), mark)

    kernel.backward()(lambda grad_output, input, *rest: torch.full_like(input, mark))
    return temporary_backend(backend)


def chosen(input=INPUT):
    return mmops.explain("roi_align", input, ROIS, 2).backend


@pytest.fixture
def fallback():
    previous = mmops.set_fallback("warn")
    yield mmops.set_fallback
    mmops.set_fallback(previous)


@pytest.fixture
def reference_only(monkeypatch):
    """The built-in CPU kernel refuses every call."""
    cpu = next(each for each in mmops.list_backends() if each.name == "cpu")
    chosen()
    monkeypatch.setattr(cpu._kernels["roi_align"], "unsupported", lambda *args: "not today")


def test_the_highest_priority_wins_and_a_tie_goes_to_the_built_in():
    assert chosen() == "cpu"
    with marking("level", 1, priority=0):
        assert chosen() == "cpu"
        with marking("high", 2), marking("low", 3, priority=5):
            assert roi_align(INPUT, ROIS, 2).unique().tolist() == [2]
            names = [each.name for each in mmops.list_backends()]
            assert names[:2] == ["high", "low"] and names[-1] == "reference"


def test_a_refusal_passes_the_call_to_the_next_backend_without_a_warning():
    with marking("acme", 1, dtypes=[torch.float32], unsupported=lambda x, *_: "too wide" * (x.shape[3] > 4)):
        assert chosen() == "acme"
        assert roi_align(INPUT.double(), ROIS, 2)[0, 0, 0, 0] == 1.5625
        explanation = mmops.explain("roi_align", INPUT.repeat(1, 1, 1, 2), ROIS, output_size=2)
        assert explanation.backend == "cpu" and "not acme: too wide" in str(explanation)


def test_pins_nest_and_unwind_on_an_error():
    with mmops.use_backend("Reference"):
        with pytest.raises(KeyError), mmops.use_backend("CPU"):
            assert chosen() == "cpu"
            raise KeyError
        assert chosen() == "reference"
    assert chosen() == "cpu"


def test_a_pin_holds_for_its_thread_alone():
    with mmops.use_backend("reference"), ThreadPoolExecutor(1) as other:
        assert (chosen(), other.submit(chosen).result()) == ("reference", "cpu")


def test_a_pinned_backend_that_cannot_serve_raises_with_every_reason():
    with marking("acme", 1), mmops.use_backend("acme"), pytest.raises(mmops.NoKernelError) as error:
        nms(torch.ones(1, 4), torch.ones(1), 0.5)
    assert "acme: has no nms kernel" in str(error.value)
    assert all(f"\n  {each.name}: " in str(error.value) for each in mmops.list_backends())


def test_backward_uses_the_backend_of_forward():
    input = INPUT.clone().requires_grad_()
    unpinned = roi_align(input, ROIS, 2).sum()
    with marking("acme", 7, priority=-1), marking("late", 9):
        with mmops.use_backend("acme"):
            pinned = roi_align(input, ROIS, 2).sum()
        thread = threading.Thread(target=pinned.backward)
        thread.start()
        thread.join()
        assert input.grad.unique().tolist() == [7]
        with mmops.use_backend("late"):
            assert torch.autograd.grad(unpinned, input)[0].sum() == 8


def test_a_kernel_with_no_backward_gets_that_of_the_reference(fallback):
    fallback("error")
    backend = mmops.Backend("acme", "cpu", priority=10)
    backend.kernel("roi_align")(lambda input, *_: torch.zeros(1, 2, 2, 2))
    input = INPUT.clone().requires_grad_()
    expected = torch.autograd.grad(roi_align(input, ROIS, 2).sum(), input)
    with temporary_backend(backend):
        assert_close(torch.autograd.grad(roi_align(input, ROIS, 2).sum(), input), expected)


def test_a_kernel_that_raises_is_not_retried():
    backend = mmops.Backend("acme", "cpu", priority=10)
    backend.kernel("roi_align")(lambda *_: 1 / 0)
    with temporary_backend(backend), pytest.raises(ZeroDivisionError):
        roi_align(INPUT, ROIS, 2)


@pytest.mark.parametrize("offset", [None, torch.zeros(0), torch.ones(3, 2, 2, 2)[:0].requires_grad_()])
def test_an_empty_offset_reaches_a_kernel_as_none(offset):
    backend, seen = mmops.Backend("acme", "cpu", priority=10), []
    backend.kernel("deform_roi_pool")(
        lambda x, rois, offset, *_: seen.append(offset) or torch.zeros(1, 2, 2, 2)
    )
    with temporary_backend(backend):
        deform_roi_pool(INPUT, ROIS, offset, 2)
    assert seen == [None]


def test_a_backend_with_nms_alone_serves_batched_nms():
    backend, sizes = mmops.Backend("acme", "cpu", priority=10), []

    @backend.kernel("nms")
    def kernel(boxes, scores, *options):
        sizes.append(len(boxes))
        with mmops.use_backend("reference"):
            return nms(boxes, scores, *options)[1]

    corners = torch.rand(30, 2) * 10
    call = (torch.cat([corners, corners + 8], 1), torch.rand(30).round(decimals=1), torch.arange(30) % 3)
    expected = batched_nms(*call, {"iou_threshold": 0.3, "max_num": 7})
    with temporary_backend(backend):
        assert_close(batched_nms(*call, {"iou_threshold": 0.3, "max_num": 7}), expected)
    assert sizes == [10, 10, 10]


@pytest.mark.usefixtures("reference_only")
class TestFallback:
    def test_warn_warns_once_with_the_reasons(self, fallback):
        with pytest.warns(mmops.FallbackWarning, match="cpu: not today") as caught:
            first, second = roi_align(INPUT, ROIS, 2), roi_align(INPUT, ROIS, 2)
        assert len(caught) == 1 and first[0, 0, 0, 0] == second[0, 0, 0, 0] == 1.5625

    def test_silent_runs_and_says_nothing(self, fallback):
        fallback("Silent")
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert roi_align(INPUT, ROIS, 2)[0, 0, 0, 0] == 1.5625

    def test_error_raises_unless_the_reference_is_pinned(self, fallback):
        fallback("error")
        with pytest.raises(mmops.NoKernelError, match=r"(?s)cpu: not today.*reference: the fallback policy"):
            roi_align(INPUT, ROIS, 2)
        assert chosen() is None
        with mmops.use_backend("reference"):
            assert roi_align(INPUT, ROIS, 2)[0, 0, 0, 0] == 1.5625


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mmops.register_backend(mmops.Backend("CPU", "cpu")), "'cpu' exists already.*reference"),
        (lambda: mmops.Backend("acme", "cpu").kernel("roi_alien"), "unknown op 'roi_alien'.*roi_align"),
        (lambda: mmops.explain("roi_alien"), "unknown op 'roi_alien'.*roi_align"),
        (lambda: mmops.use_backend("tpu"), "unknown backend 'tpu'.*cpu.*reference"),
        (lambda: mmops.set_fallback("loud"), "warn, error, silent, got 'loud'"),
    ],
)
def test_a_wrong_name_raises_and_lists_the_valid_ones(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_meta_tensors_give_the_shape():
    assert roi_align(INPUT.to("meta"), ROIS.to("meta"), (3, 5)).shape == (1, 2, 3, 5)


def test_a_pin_decorates_a_function():
    pinned = mmops.use_backend("reference")(chosen)
    assert (pinned(), pinned(), chosen()) == ("reference", "reference", "cpu")


def test_a_backend_may_refuse_one_device():
    backend = mmops.Backend("acme", "cpu", priority=10, unavailable_on=lambda device: f"{device} is too old")
    backend.kernel("roi_align")(lambda *_: 1 / 0)
    with temporary_backend(backend):
        assert "acme: unavailable on cpu: cpu is too old" in str(mmops.explain("roi_align", INPUT, ROIS, 2))


def test_a_kernel_that_finds_itself_unavailable_is_asked_once():
    backend, asked = mmops.Backend("acme", "cpu", priority=10), []

    def unbuilt(*args):
        asked.append(args)
        raise mmops.KernelUnavailable("no compiler")

    backend.kernel("roi_align")(unbuilt)
    with temporary_backend(backend):
        assert [roi_align(INPUT, ROIS, 2)[0, 0, 0, 0] for _ in range(2)] == [1.5625] * 2 and len(asked) == 1
        with mmops.use_backend("acme"), pytest.raises(mmops.NoKernelError, match="on cpu: no compiler"):
            roi_align(INPUT, ROIS, 2)


def test_a_backward_that_finds_itself_unavailable_falls_back_under_the_policy(fallback):
    backend, input = mmops.Backend("acme", "cpu", priority=10), INPUT.clone().requires_grad_()

    @backend.kernel("roi_align")(lambda *_: torch.zeros(1, 2, 2, 2)).backward()
    def unbuilt(*args):
        raise mmops.KernelUnavailable("no compiler")

    with temporary_backend(backend):
        with pytest.warns(mmops.FallbackWarning, match="backward is unavailable on cpu: no compiler"):
            assert torch.autograd.grad(roi_align(input, ROIS, 2).sum(), input)[0].sum() == 8
        fallback("error")
        with pytest.raises(mmops.NoKernelError, match="no compiler"):
            roi_align(input, ROIS, 2).sum().backward()


def test_a_training_step_asks_its_backend_once():
    asked = []
    with marking("acme", 1, unsupported=lambda *args: asked.append(args)):
        roi_align(INPUT.clone().requires_grad_(), ROIS, 2).sum().backward()
    assert len(asked) == 1


@pytest.mark.parametrize("interrupt", ["signal.raise_signal(signal.SIGINT)", "raise KeyboardInterrupt"])
def test_an_interrupt_while_kernels_are_imported_arrives_and_spoils_nothing(tmp_path, monkeypatch, interrupt):
    backend = mmops.Backend("acme", "cpu", priority=10, kernels="acme_kernels")
    (tmp_path / "acme_kernels.py").write_text(
        "import os, signal, mmops\n"
        "mmops.list_backends()[0].kernel('roi_align')(lambda *_: 1 / 0)\n"
        f"if os.environ.pop('INTERRUPT', None): {interrupt}\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("INTERRUPT", "1")
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with temporary_backend(backend):
        with pytest.raises(KeyboardInterrupt):
            chosen()
        assert chosen() == "acme" and signal.signal(signal.SIGINT, handler) is signal.default_int_handler
    del sys.modules["acme_kernels"]
