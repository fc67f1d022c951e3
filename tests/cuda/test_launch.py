"""Launching kept kernels, and falling back when Triton can't build one."""

import contextlib
import itertools
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

from tests.cuda.kernels import kernel_of, triton_ops  # isort: skip  # Skips this module without Triton.

import triton
import triton.language as tl

import mmops
from mmops._core import registry
from mmops.backends import cuda
from mmops.backends.cuda._runtime import kept_kernels, launch
from mmops.testing import Make, assert_close, calls
from mmops.testing.sample import inputs_of
from tests.cuda.device import cuda_device, on_cuda, without_gpu


def _scale(target, source, count, factor: tl.float64, shift: tl.int32, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(source + at, at < count)
    tl.store(target + at, values * factor + shift, at < count)


def scale(launcher, source, factor=2.0, shift=0, block=128):
    target = torch.empty_like(source)
    launcher[launch.blocks(len(source), block)](
        target, source, len(source), factor, shift, BLOCK=block, num_warps=1
    )
    assert torch.equal(target, source * factor + shift)


def public_launches(launcher):
    return mock.patch.object(launcher.jitted, "run", wraps=launcher.jitted.run)


@on_cuda
def test_a_second_launch_goes_round_triton(device):
    launcher = launch.kernel(_scale)
    scale(launcher, torch.arange(32.0, device=device))
    with public_launches(launcher) as public:
        scale(launcher, torch.arange(320.0, device=device), 0.5, 16)
    public.assert_not_called()


@on_cuda
def test_a_kept_kernel_serves_only_what_it_was_compiled_for(device):
    """The first variant loads four aligned floats at once, which would be wrong for each of the others."""
    launcher, values = launch.kernel(_scale), torch.arange(200.0, device=device)
    for _ in range(2):
        for source in (values[:160], values[1:161], values[:157], values[:1], values[:160].double()):
            scale(launcher, source)
        scale(launcher, values[:160], block=64)


@pytest.mark.parametrize("change", [{"device_caches": None}, {"device_caches": {0: [lambda: None]}}])
@on_cuda
def test_the_public_way_serves_when_private_names_change(device, change):
    launcher = launch.kernel(_scale)
    launcher._kept = kept_kernels.KeptKernels(mock.Mock(**change))
    scale(launcher, torch.arange(32.0, device=device))
    with public_launches(launcher) as public:
        scale(launcher, torch.arange(32.0, device=device))
    public.assert_called()


@on_cuda
def test_a_profiler_sees_every_launch(device):
    launcher, seen = launch.kernel(_scale), []
    scale(launcher, torch.arange(32.0, device=device))
    with mock.patch.object(
        triton.knobs.runtime, "launch_enter_hook", lambda each: seen.append(each.get()["name"])
    ):
        scale(launcher, torch.arange(32.0, device=device))
    assert seen == ["_scale"]


@triton.jit
def _wrong_step():
    return tl.arange(0, 3)


def _wrong(target):
    tl.store(target + _wrong_step(), 0)


@contextlib.contextmanager
def unavailable_kernels():
    """Yield the device, with failures to build raised as outside the emulator."""
    with cuda_device() as device, mock.patch.object(launch, "KernelUnavailable", mmops.KernelUnavailable):
        yield device


def test_a_compile_error_is_the_reason():
    with unavailable_kernels() as device, pytest.raises(mmops.KernelUnavailable) as raised:
        launch.kernel(_wrong)[1](torch.ones(3, device=device))
    assert str(raised.value).startswith("Triton can't build _wrong: ") and "power of 2" in str(raised.value)


@without_gpu
def test_a_launcher_that_can_not_be_built_is_the_reason():
    failure = subprocess.CalledProcessError(1, "gcc")
    with (
        unavailable_kernels(),
        mock.patch.object(triton.runtime.driver.active, "launcher_cls", side_effect=failure),
        pytest.raises(mmops.KernelUnavailable, match="can't build _scale: CalledProcessError: Command 'gcc'"),
    ):
        scale(launch.kernel(_scale), torch.ones(32))


@contextlib.contextmanager
def failing_to_build(op, nth):
    """Put the emulated backend in the place of `cpu`, and fail its nth launch. Yield the launches tried."""
    tried, compile, kernel = [], launch.Launcher.compile, kernel_of(op)

    def compile_or_fail(launcher, *arguments):
        tried.append(launcher)
        if len(tried) == nth:
            raise RuntimeError("planted")
        return compile(launcher, *arguments)

    with (
        unavailable_kernels(),
        mock.patch.object(cuda.backend, "device_type", "cpu"),
        mock.patch.object(registry.get_backend("cpu"), "device_type", "absent"),
        mock.patch.object(kept_kernels.KeptKernels, "launch", return_value=False),
        mock.patch.object(launch.Launcher, "compile", compile_or_fail),
    ):
        try:
            yield tried
        finally:
            for each in (kernel, *kernel.backwards):
                each.unavailable.clear()


def first_sample(name):
    samples = inputs_of(name).build_samples(Make("cpu", torch.float32)).values()
    return next(each for each in samples if each.smooth and not each.host_raises)


def run_unpinned(op, sample):
    with mock.patch.object(calls, "use_backend", contextlib.nullcontext):
        return vars(calls.run(op, None, sample))


@without_gpu
@pytest.mark.filterwarnings("ignore::mmops.FallbackWarning")
@pytest.mark.parametrize("name", ["nms", "roi_align", "modulated_deform_conv2d"])
def test_a_call_survives_the_failure_of_any_of_its_launches(name):
    """Earlier launches of the call have run by then, in forward or in backward."""
    op, sample = triton_ops()[name], first_sample(name)
    expected = vars(calls.run(op, "reference", sample))
    for nth in itertools.count(1):
        with failing_to_build(op, nth) as tried:
            assert_close(run_unpinned(op, sample), expected)
            if len(tried) < nth:
                break
            assert sum(bool(each.unavailable) for each in (kernel_of(op), *kernel_of(op).backwards)) == 1
    assert nth > 2


@without_gpu
def test_the_policy_decides_what_follows_a_failure():
    op, sample = triton_ops()["nms"], first_sample("nms")
    reason = "its nms kernel is unavailable on cpu: Triton can't build _\\w+: RuntimeError: planted"
    before = mmops.set_fallback("warn")
    try:
        with failing_to_build(op, 1), pytest.warns(mmops.FallbackWarning, match=reason):
            run_unpinned(op, sample)
        with failing_to_build(op, 1), pytest.raises(mmops.NoKernelError, match=reason):
            calls.run(op, "cuda", sample)
        mmops.set_fallback("error")
        with failing_to_build(op, 1), pytest.raises(mmops.NoKernelError, match=reason):
            run_unpinned(op, sample)
    finally:
        mmops.set_fallback(before)


_INTERPRETED_CALL = """
import torch, mmops
from mmops.ops import roi_align
maps, rois = torch.randn(1, 3, 4, 5, requires_grad=True), torch.tensor([[0.0, 1, 0, 4, 3]])
outcomes = []
for backend in ("cuda", "reference"):
    with mmops.use_backend(backend):
        pooled = roi_align(maps, rois, 2)
    outcomes.append([pooled, *torch.autograd.grad(pooled.sum(), maps)])
torch.testing.assert_close(*outcomes)
"""


def test_the_interpreter_serves_pinned_cpu_tensors():
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    subprocess.run(
        [sys.executable, "-W", "error::RuntimeWarning", "-c", _INTERPRETED_CALL], env=environment, check=True
    )
