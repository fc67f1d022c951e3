"""The CPU kernels under threads, forks, and caches in any state."""

import ctypes
import gc
import multiprocessing
import os
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import mmops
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


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield torch.set_num_threads
    torch.set_num_threads(before)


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


SORT = """
import numpy as np
from mmops.backends.cpu._boxes.sorting import sort_by
order = np.arange(3)
sort_by(order, np.array([7, 9, 2]))
print(order.tolist(), "loaded" if sort_by.stats.cache_hits else "compiled")
"""


@pytest.fixture
def install(tmp_path):
    """A copy of the package with no kernel cache."""
    shutil.copytree(
        Path(mmops.__file__).parent, tmp_path / "mmops", ignore=shutil.ignore_patterns("__pycache__")
    )
    return tmp_path


def start(install, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"} | variables
    return subprocess.Popen(
        [sys.executable, "-c", SORT], cwd=install, env=environment, stdout=subprocess.PIPE
    )


def outcome(process):
    order, _, how = process.communicate(timeout=300)[0].decode().strip().rpartition(" ")
    assert order == "[2, 0, 1]"
    return how


def test_a_cache_that_is_filled_at_once_then_damaged_then_outdated(install):
    for process in [start(install) for _ in range(3)]:
        outcome(process)
    assert outcome(start(install)) == "loaded"
    (file,) = install.rglob("*.nbc")
    file.write_bytes(file.read_bytes()[:500])
    assert outcome(start(install)) == "compiled"
    shared_step = install / "mmops/backends/cpu/_runtime/scratch.py"
    shared_step.write_text(shared_step.read_text().replace("size), 64)", "size), 128)"))
    assert outcome(start(install)) == "compiled"


@pytest.mark.skipif(sys.platform != "linux", reason="sets the user's cache folder the Linux way")
def test_a_read_only_install_caches_for_the_user_or_not_at_all(install):
    # A file in the folder's place blocks root too, which permissions do not.
    blocked = install / "mmops/backends/cpu/__pycache__"
    blocked.touch()
    assert outcome(start(install, XDG_CACHE_HOME=str(install / "user"))) == "compiled"
    assert len(list((install / "user").rglob("*.nbc"))) == 1
    assert outcome(start(install, XDG_CACHE_HOME=str(blocked / "user"))) == "compiled"
