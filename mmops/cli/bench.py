"""Time each op beside the other libraries that have it."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import importlib.util
import json
import platform
import sys
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

import mmops
from mmops.cli import UsageError
from mmops.cli._numbers import between, worker_count
from mmops.cli._output import print_table, with_progress

if TYPE_CHECKING:
    from mmops.bench.measure import Result

FORMAT_VERSION = 1
_PACKAGES = ("torch", "numba", "triton", "torchvision", "onnxruntime", "openvino", "shapely", "opencv-python")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names",
        nargs="*",
        metavar="WORKLOAD",
        help="ops, workloads, or host_time for that of the cuda backend (default: all)",
    )
    parser.add_argument("--device", default="cpu", type=str.lower)
    parser.add_argument("--backend", help="pin this backend")
    parser.add_argument("--threads", type=worker_count, help="for every contender (default: torch's)")
    parser.add_argument(
        "--seconds", type=between(0.0, 3600.0), default=1.0, help="to time each contender for (default: 1)"
    )
    parser.add_argument("--growth", action="store_true", help="also time ten times the size")
    parser.add_argument(
        "--json", nargs="?", const="-", metavar="FILE", help="write JSON to FILE, or to stdout"
    )


def run(options: argparse.Namespace) -> int:
    from mmops.bench.host_time import measure_host_time
    from mmops.bench.measure import measure
    from mmops.bench.workload import find_workloads
    from mmops.testing import devices

    present = {name: device for device in reversed(devices()) for name in (device.type, str(device))}
    if options.device not in present:
        raise UsageError(f"--device must be one of {', '.join(sorted(present))}, got {options.device!r}")
    if options.json and (Path(options.json).is_dir() or not Path(options.json).parent.is_dir()):
        raise UsageError(f"--json must name a file in a folder that exists, got {options.json!r}")
    device = present[options.device]
    try:
        host_rows, names = _split_host_rows(options)
        workloads = find_workloads(names, device.type, models=True) if names or not options.names else []
        pin = mmops.use_backend(options.backend) if options.backend else contextlib.nullcontext()
    except ValueError as error:
        raise UsageError(str(error)) from error
    for each in [each for each in workloads if each.model_of and not importlib.util.find_spec(each.model_of)]:
        print(f"{each.name} is left out: it needs `pip install {each.model_of}`", file=sys.stderr)
        workloads.remove(each)
    if options.threads:
        torch.set_num_threads(options.threads)

    with pin, contextlib.closing(with_progress(workloads, [each.name for each in workloads])) as running:
        results = [measure(each, device, options.seconds, options.growth) for each in running]
    results += [measure_host_time(each, options.seconds) for each in with_progress(host_rows, host_rows)]
    report = _report(results, device, options.backend)
    if options.json == "-":
        print(json.dumps(report, indent=2))
        return 0
    if options.json:
        Path(options.json).write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
    print(f"{report['hardware']}, {report['threads']} threads; median times in ms\n")
    header = ["workload", "mmops", "peers", "ratio", "target", "limit", "scratch MB", "growth", "verdict"]
    print_table(header, map(_row, results))
    for name, reason in {name: why for each in results for name, why in each.absent_peers.items()}.items():
        print(f"{name} was not timed ({reason}); `make bench` installs the peers")
    return 0


def _split_host_rows(options: argparse.Namespace) -> tuple[list[str], list[str]]:
    """Return the rows of host time that are wanted, and the other names."""
    from mmops.bench.host_time import GROUP, ROWS, why_not_measurable

    if not options.names:
        return [] if options.backend not in (None, "cuda") or why_not_measurable() else list(ROWS), []
    named = [each.lower() for each in options.names if each.lower().startswith(GROUP)]
    if unknown := [each for each in named if each != GROUP and each not in ROWS]:
        raise ValueError(f"unknown workload {unknown[0]!r}; those of host time are: {', '.join(ROWS)}")
    if named and (reason := why_not_measurable()):
        raise ValueError(f"{GROUP} can't be measured: {reason}")
    others = [each for each in options.names if each.lower() not in named]
    return [each for each in ROWS if GROUP in named or each in named], others


def _report(results: list[Result], device: torch.device, backend: str | None) -> dict[str, Any]:
    versions = {"mmops": mmops.__version__}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    host = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return {
        "format": FORMAT_VERSION,
        "device": device.type,
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else host,
        "threads": torch.get_num_threads(),
        "backend": backend,
        "versions": versions,
        "results": [dataclasses.asdict(each) for each in results],
    }


def _row(result: Result) -> list[str]:
    missed = {
        "speed": result.misses_target(),
        "memory": (result.scratch_mb or 0) > (result.max_scratch_mb or 0),
        "growth": (result.growth or 0) > (result.max_growth or 0),
    }
    misses = ", ".join(name for name, is_missed in missed.items() if is_missed)
    return [
        result.name,
        _figure(result.ms),
        ", ".join(f"{name} {_figure(ms)}" for name, ms in result.peers_ms.items()) or "-",
        f"{_figure(result.ratio)}x" if result.ratio else "-",
        f"{result.target:.3g}x {result.target_of or ''}".strip(),
        f"{result.limit} {_figure(result.limit_ms)}" if result.limit_ms else "-",
        "-" if result.scratch_mb is None else f"{result.scratch_mb:.0f} of {result.max_scratch_mb:.0f}",
        f"{result.growth:.1f}x of {result.max_growth:g}x" if result.growth else "-",
        f"missed {misses}" if misses else "met" if result.ratio else "no peer",
    ]


def _figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
