"""Timing a workload and measuring its memory."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import re
import statistics
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch

from mmops._core.registry import REFERENCE
from mmops._core.select import pin
from mmops.backends.cpu._runtime import pages
from mmops.bench.workload import Call, Contest, Setup, Workload
from mmops.testing.calls import tensors_in

SCRATCH_ALLOWANCE_MB = 64
REFERENCE_SCRATCH_MB = 2000
_TURNS, _LONGEST_TURN = 10, 0.5
# A model's call takes seconds and gains a share of them, which three calls can't tell from the noise.
_LONGER_FOR_MODELS = 45


@dataclass
class Result:
    """What was measured for one workload. Times are medians; None stands for not measured."""

    name: str
    target: float
    ms: float = 0.0
    peers_ms: dict[str, float] = field(default_factory=dict)
    absent_peers: dict[str, str] = field(default_factory=dict)
    ratio: float | None = None
    limit: str | None = None
    limit_ms: float | None = None
    scratch_mb: float | None = None
    max_scratch_mb: float | None = None
    growth: float | None = None
    max_growth: float | None = None
    target_of: str | None = None

    def misses_target(self) -> bool:
        if self.target_of in self.peers_ms:
            return self.peers_ms[self.target_of] / self.ms < self.target
        return self.ratio is not None and self.ratio < self.target


def measure(workload: Workload, device: torch.device, seconds: float, growth: bool = False) -> Result:
    """Compare the contenders' results, then time each for about `seconds`."""
    result = Result(workload.name, workload.targets[device.type])
    contest = _build(workload, Setup(device))
    ours, result.target_of = contest.ours(), contest.target_of
    calls = {"mmops": contest.ours}
    for name, peer in contest.peers.items():
        try:
            calls[name] = peer.prepare()
        except ImportError as error:
            result.absent_peers[name] = str(error)
            continue
        try:
            theirs = _on_one_thread(calls[name]) if peer.races else calls[name]()
            (peer.compare or contest.compare)(theirs, peer.expects() if peer.expects else ours)
        except AssertionError as error:
            raise AssertionError(f"{workload.name}: {name} and mmops disagree: {error}") from error
    del ours
    if contest.limit:
        result.limit, calls["limit"] = contest.limit
    times = median_ms(calls, device, seconds * (_LONGER_FOR_MODELS if workload.model_of else 1))
    result.ms, result.limit_ms, result.peers_ms = times.pop("mmops"), times.pop("limit", None), times
    result.ratio = min(times.values()) / result.ms if times else None
    if workload.model_of:
        return result
    result.scratch_mb = scratch_mb(contest.ours, device)
    result.max_scratch_mb = sum(each.nbytes for each in contest.inputs) / 1e6 + SCRATCH_ALLOWANCE_MB
    if pin.name == REFERENCE:
        result.max_scratch_mb = REFERENCE_SCRATCH_MB
    if growth and workload.max_growth:
        sizes = {"small": contest.ours, "large": _build(workload, Setup(device, scale=10)).ours}
        times = median_ms(sizes, device, seconds)
        result.growth, result.max_growth = times["large"] / times["small"], workload.max_growth
    return result


def _on_one_thread(call: Call) -> object:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return call()
    finally:
        torch.set_num_threads(threads)


def _build(workload: Workload, setup: Setup) -> Contest:
    torch.manual_seed(0)
    return workload.build(setup)


def median_ms(calls: dict[str, Call], device: torch.device, seconds: float) -> dict[str, float]:
    """Let the contenders take turns, so that a change in the machine's speed reaches them all."""
    synchronize = torch.get_device_module(device.type).synchronize
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for call in calls.values():
        call()
    while unfinished := [name for name, times in samples.items() if len(times) < 3 or sum(times) < seconds]:
        for name in unfinished:
            deadline, end = time.perf_counter() + min(seconds / _TURNS, _LONGEST_TURN), None
            while end is None or end < deadline:
                synchronize(device)
                start = time.perf_counter()
                calls[name]()
                synchronize(device)
                end = time.perf_counter()
                samples[name].append(end - start)
    return {name: 1e3 * statistics.median(times) for name, times in samples.items()}


def scratch_mb(call: Call, device: torch.device) -> float | None:
    """Return the peak memory of a call beyond its results; None where the system does not tell."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before, results = torch.cuda.memory_allocated(device), call()
        peak = torch.cuda.max_memory_allocated(device) - before
    elif _reset_peak_resident():
        before, results = _resident("VmRSS"), call()
        peak = _resident("VmHWM") - before
    else:
        return None
    return max(peak - sum(each.nbytes for each in tensors_in(results)), 0) / 1e6


def _reset_peak_resident() -> bool:
    pages.release()
    with contextlib.suppress(OSError, AttributeError, TypeError):  # Only Linux with glibc can.
        ctypes.CDLL(None).malloc_trim(0)
        return Path("/proc/self/clear_refs").write_text("5") > 0
    return False


def _resident(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[0])
