"""The order of the stream calls, which the documentation of `Tensor.record_stream` prescribes."""

import contextlib

import pytest
import torch

import mmops
from mmops.backends.cuda import scatter as kernels
from mmops.parallel import DataContainer, DataParallel, gather, scatter
from mmops.testing import assert_close
from mmops.testing.targets import temporary_backend

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no CUDA device")


@pytest.fixture
def recorded(monkeypatch):
    """Stand in for two GPUs whose streams and tensors log what is asked of them."""
    log, current = [], {}

    class Stream:
        def __init__(self, device, role="copy"):
            self.device, self.name = device, f"{role} {device.index}"
            if role == "copy":
                log.append(("create", self.name))

        def wait_stream(self, other):
            log.append(("wait", self.name, other.name))

    class Uploaded(torch.Tensor):
        device = property(lambda self: self.gpu)
        is_cpu = False

        def record_stream(self, stream):
            log.append(("record", self.numel(), stream.name))

    def current_stream(device):
        return current.get(device) or Stream(device, "main")

    @contextlib.contextmanager
    def stream(chosen):
        outer, current[chosen.device] = current.get(chosen.device), chosen
        yield
        current[chosen.device] = outer

    def to(tensor, device, non_blocking=False):
        log.append(("copy", tensor.numel(), current_stream(device).name, non_blocking))
        copy = tensor.as_subclass(Uploaded)
        copy.gpu = device
        return copy

    stand_ins = {"Stream": Stream, "stream": stream, "current_stream": current_stream}
    for name, stand_in in {**stand_ins, "is_available": lambda: True, "device_count": lambda: 2}.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch.Tensor, "to", to)
    backend = mmops.Backend("recording", "cuda", priority=10)
    backend.kernel("scatter")(kernels.scatter.function)
    kernels._copy_stream.cache_clear()
    with temporary_backend(backend):
        yield log
    kernels._copy_stream.cache_clear()


def test_the_consumer_waits_for_the_copies_and_each_is_recorded_on_it(recorded):
    boxes = DataContainer([[torch.ones(3), [torch.ones(4)]], [torch.ones(5), [torch.ones(6)]]])
    scatter({"images": torch.ones(2, 7), "boxes": boxes}, ["cuda:0", "cuda:1"])
    expected = []
    for gpu, sizes in enumerate([(7, 4, 3), (7, 6, 5)]):
        expected += [("create", f"copy {gpu}"), *(("copy", size, f"copy {gpu}", True) for size in sizes)]
        expected += [
            ("wait", f"main {gpu}", f"copy {gpu}"),
            *(("record", size, f"main {gpu}") for size in sizes),
        ]
    assert recorded == expected


def test_the_copy_stream_is_kept_and_the_consumer_is_the_callers_stream(recorded):
    scatter(torch.ones(2), ["cuda:1"])
    recorded.clear()
    with torch.cuda.stream(torch.cuda.Stream(torch.device("cuda:1"), "own")):
        scatter(torch.ones(2), ["cuda:1"])
    assert recorded == [("copy", 2, "copy 1", True), ("wait", "own 1", "copy 1"), ("record", 2, "own 1")]


def test_a_tensor_from_another_gpu_is_copied_on_the_current_stream(recorded):
    (on_first,) = scatter(torch.ones(2), ["cuda:0"])
    recorded.clear()
    scatter(on_first, ["cuda:1"])
    assert recorded == [("copy", 2, "main 1", False)]


@needs_gpu
def test_uploads_are_not_overwritten_while_a_slow_consumer_reads_them():
    sums = []
    for value in range(8):
        ([[upload]],) = scatter([[torch.full((1 << 22,), value).pin_memory()]], [0])
        torch.cuda._sleep(20_000_000)
        sums.append(upload.sum())
        del upload
    assert gather(sums, "cpu").tolist() == [value << 22 for value in range(8)]


@needs_gpu
def test_data_parallel_on_every_gpu_under_the_callers_stream():
    model, input = torch.nn.Linear(8, 2), torch.randn(16, 8).pin_memory()
    expected = model(input)
    wrapped, stream = DataParallel(model), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        assert_close(wrapped(input), expected)
