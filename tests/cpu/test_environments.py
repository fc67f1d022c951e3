"""The CPU kernels under threads, forks, and whatever else a process may do."""

import ctypes
import gc
import multiprocessing
import os
import platform
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from mmops.ops import batched_nms, deform_roi_pool, roi_align
from mmops.testing import assert_close

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system can't fork")


def train_step(seed):
    """Work that is large enough for every kernel to use threads."""
    generator = torch.Generator().manual_seed(seed)
    input = torch.randn(1, 96, 50, 60, generator=generator, requires_grad=True)
    corners = torch.rand(4000, 2, generator=generator) * 45
    boxes, scores = torch.cat([corners, corners + 12], dim=1), torch.rand(4000, generator=generator)
    dets, kept = batched_nms(boxes, scores, torch.arange(4000) % 5, {"iou_threshold": 0.5, "max_num": 60})
    offset = torch.randn(60, 2, 7, 7, generator=generator, requires_grad=True)
    pooled = deform_roi_pool(input, torch.nn.functional.pad(dets[:, :4], (1, 0)), offset, 7)
    return [kept, pooled.detach(), *torch.autograd.grad(pooled, [input, offset], pooled.detach())]


def test_results_are_the_same_in_every_bit_for_any_number_of_threads(threads):
    expected = train_step(0)
    for count in (1, 2, 5):
        threads(count)
        assert_close(train_step(0), expected, rtol=0, atol=0)


def test_concurrent_python_threads(threads):
    expected = [train_step(seed) for seed in range(12)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(train_step, range(12))), expected, rtol=0, atol=0)


@needs_fork
def test_forked_dataloader_workers_after_use_in_the_parent(threads):
    expected = [train_step(seed) for seed in range(2)]
    loader = torch.utils.data.DataLoader(
        range(2), None, num_workers=2, collate_fn=train_step, multiprocessing_context="fork", timeout=120
    )
    assert_close(list(loader), expected, rtol=0, atol=0)


@needs_fork
def test_a_forked_child_that_keeps_the_thread_count(threads):
    input, rois = torch.randn(1, 96, 50, 60), torch.tensor([[0.0, 2, 3, 40, 45]] * 100)
    expected = roi_align(input, rois, 7).numpy()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(int((roi_align(input, rois, 7).numpy() != expected).any())), daemon=True
    )
    child.start()
    child.join(120)
    assert child.exitcode == 0


FORK_FIRST = """
import os, signal, torch

def child():
    from mmops.backends.cpu._runtime.threads import thread_count
    from mmops.ops import roi_align
    input = torch.from_numpy(ones)
    rois = torch.tensor([[0.0, 2, 3, 40, 45]] * 100)
    print(thread_count(1e9), set(roi_align(input, rois, 7).numpy().round(4).ravel().tolist()), flush=True)

torch.set_num_threads(2)
ones = (torch.zeros(1, 96, 50, 60) + 1).numpy()
if not os.fork():
    signal.alarm(600)
    child()
    os._exit(0)
os.wait()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only GNU's OpenMP hangs after a fork")
def test_a_forked_child_of_a_parent_that_ran_only_torchs_threads(in_new_process):
    assert in_new_process(FORK_FIRST) == "1 {1.0}"


@pytest.mark.skipif(sys.platform != "linux", reason="only GNU's OpenMP hangs after a fork")
def test_a_worker_that_imports_torch_after_the_fork_has_threads(in_new_process):
    program = """
import os
if not os.fork():
    import torch
    from mmops.backends.cpu._runtime.threads import thread_count
    torch.set_num_threads(2)
    print(thread_count(1e9), flush=True)
    os._exit(0)
os.wait()
"""
    assert in_new_process(program) == "2"


def test_inference_mode_and_a_second_backward_pass(host_backend):
    input, rois = torch.randn(1, 3, 8, 8, requires_grad=True), torch.tensor([[0.0, 1, 1, 6, 7]])
    pooled = roi_align(input, rois, 2)
    with torch.inference_mode():
        assert_close(roi_align(input.clone(), rois.clone(), 2), pooled)
    first = torch.autograd.grad(pooled.sum(), input, retain_graph=True)
    assert_close(torch.autograd.grad(pooled.sum(), input), first, rtol=0, atol=0)


def test_another_default_dtype_and_device():
    input, rois = torch.randn(1, 3, 8, 8), torch.tensor([[0.0, 1, 1, 6, 7]])
    expected = roi_align(input, rois, 2)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            assert_close(roi_align(input, rois, 2), expected)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc", reason="reads the resident size through glibc and /proc"
)
def test_memory_stays_flat_over_thousands_of_changing_shapes():
    def run(steps):
        for step in steps:
            input = torch.ones(1, 1 + step % 37, 8 + step % 31, 8 + step % 29, requires_grad=True)
            rois = torch.rand(1 + step % 41, 5) * torch.tensor([0, 4, 4, 30, 30])
            offset = torch.zeros(len(rois), 2, 2, 2, requires_grad=True)
            deform_roi_pool(input, rois, offset, 2).sum().backward()
            batched_nms(rois[:, 1:], rois[:, 1], torch.arange(len(rois)) % 3, {"iou_threshold": 0.5})
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # What the allocator holds back swings by megabytes.
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    warm = run(range(500))
    assert run(range(500, 3500)) - warm < 4e6


@pytest.mark.skipif(sys.platform != "linux", reason="relies on memory that is mapped only when touched")
def test_the_far_end_of_more_than_two_to_the_31_elements():
    input = torch.empty(3, 4096, 4096, 48, dtype=torch.bfloat16).permute(0, 3, 1, 2)
    corner = input[-1:, :, -8:, -8:].normal_()
    assert input.numel() > 2**31
    pooled = roi_align(input, torch.tensor([[2.0, 4090, 4090, 4096, 4096]]), 2)
    assert_close(pooled, roi_align(corner, torch.tensor([[0.0, 2, 2, 8, 8]]), 2))
