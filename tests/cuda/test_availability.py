"""Why the cuda backend says that it can't run."""

import os
import shutil
import sys
import sysconfig
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
import torch

import mmops
from mmops._core import registry, select
from mmops.backends import cuda

pytestmark = pytest.mark.skipif(os.name != "posix", reason="Triton's tools are looked for on POSIX only")


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Return a function that makes this a machine with GPUs of these capabilities."""

    def pretend(gpus=((8, 0),), triton="3.4.0", built=True, compiler=True, headers=True):
        if headers:
            (tmp_path / "Python.h").touch()
        module = triton and SimpleNamespace(__version__=triton, __spec__=ModuleSpec("triton", None))
        monkeypatch.setitem(sys.modules, "triton", module)
        monkeypatch.delenv("CC", raising=False)
        monkeypatch.setattr(cuda, "INTERPRETED", False)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(gpus))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: gpus[device.index])
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: built)
        monkeypatch.setattr(shutil, "which", lambda name: name if compiler else None)
        monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
        cuda.backend._forget_availability()

    yield pretend
    cuda.backend._forget_availability()


@pytest.mark.parametrize(
    ("traits", "reason"),
    [
        ({}, None),
        ({"triton": "3.10.0+git1234"}, None),
        ({"gpus": []}, "torch finds no CUDA device"),
        ({"gpus": [], "built": False}, "this build of torch has no CUDA"),
        ({"triton": None}, "triton is not installed (torch brings it on Linux)"),
        (
            {"gpus": [], "triton": None},
            "torch finds no CUDA device, and triton is not installed (torch brings it on Linux)",
        ),
        ({"triton": "3.3.1"}, "the kernels need Triton 3.4, which comes with torch 2.8, and this is 3.3.1"),
        ({"gpus": [(6, 1)]}, "Triton needs compute capability 7.0, and cuda:0 has 6.1"),
        ({"compiler": False}, "Triton needs gcc or clang on the PATH, or CC set, to launch kernels"),
        ({"headers": False}, "Triton needs Python's C headers (python3-dev) to launch kernels"),
    ],
)
def test_the_reason(machine, traits, reason):
    machine(**traits)
    assert cuda.backend.why_unavailable() == reason


def route_on(device, backend=cuda.backend):
    dtypes = (torch.float32, torch.float32)
    return select.plan_route(registry.get_op("nms"), backend, torch.device(device), dtypes, False)


def test_an_old_card_disables_no_other(machine):
    pytest.importorskip("triton", "3.4", reason="Triton 3.4 or later is not installed")
    pytest.importorskip("mmops.backends.cuda.nms")
    machine(gpus=[(6, 1), (9, 0)])
    assert (
        route_on("cuda:0") == "unavailable on cuda:0: Triton needs compute capability 7.0, and cuda:0 has 6.1"
    )
    assert route_on("cuda:1").backend is cuda.backend


def test_an_old_triton_leaves_the_gpu_to_the_reference(machine):
    machine(triton="3.1.0")
    serving = [each.name for each in mmops.list_backends() if not isinstance(route_on("cuda:0", each), str)]
    assert serving == ["reference"]
