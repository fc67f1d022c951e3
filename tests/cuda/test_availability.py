"""Why the cuda backend says that it can't run."""

import importlib.util
import os
import shutil
import sysconfig

import pytest
import torch

from mmops.backends import cuda


@pytest.mark.skipif(os.name != "posix", reason="the tools that Triton needs are looked for on POSIX only")
@pytest.mark.parametrize(
    ("lacks", "reason"),
    [
        ((), None),
        (("device",), "torch finds no CUDA device"),
        (("device", "build"), "this build of torch has no CUDA"),
        (("triton",), "triton is not installed (torch brings it on Linux)"),
        (
            ("device", "triton"),
            "torch finds no CUDA device, and triton is not installed (torch brings it on Linux)",
        ),
        (("capability",), "Triton needs compute capability 7.0, and a device has 6.1"),
        (("compiler",), "Triton needs gcc or clang on the PATH, or CC set, to launch kernels"),
        (("headers",), "Triton needs Python's C headers (python3-dev) to launch kernels"),
    ],
)
def test_the_reason(monkeypatch, tmp_path, lacks, reason):
    if "headers" not in lacks:
        (tmp_path / "Python.h").touch()
    with monkeypatch.context() as patch:
        patch.delenv("CC", raising=False)
        patch.setattr(cuda, "INTERPRETED", False)
        patch.setattr(torch.cuda, "is_available", lambda: "device" not in lacks)
        patch.setattr(torch.cuda, "device_count", lambda: 1)
        patch.setattr(
            torch.cuda, "get_device_capability", lambda _: (6, 1) if "capability" in lacks else (8, 0)
        )
        patch.setattr(torch.backends.cuda, "is_built", lambda: "build" not in lacks)
        patch.setattr(importlib.util, "find_spec", lambda _: None if "triton" in lacks else object())
        patch.setattr(shutil, "which", lambda name: None if "compiler" in lacks else name)
        patch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
        given = cuda._unavailable()
    assert given == reason
