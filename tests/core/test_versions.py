"""What an older torch lacks is made up for, or refused by name."""

import types

import pytest
import torch

from mmops import _versions
from mmops.cli import main


def test_a_feature_names_the_torch_that_it_needs():
    major, minor = _versions.TORCH
    _versions.require_torch(major, minor, "flying")
    with pytest.raises(NotImplementedError, match=rf"flying needs torch {major}\.{minor + 1} or later, not"):
        _versions.require_torch(major, minor + 1, "flying")


def test_the_command_says_that_the_simulator_needs_a_newer_torch(monkeypatch, capsys):
    monkeypatch.setattr(_versions, "TORCH", (2, 9))
    with pytest.raises(SystemExit, match="2"):
        main(["check", "mlu", "--simulate-mlu"])
    assert "the simulated MLU needs torch 2.10" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("present", "expected"), [([], None), (["xpu"], "xpu"), (["mps"], "mps"), (["cuda", "npu"], "npu")]
)
def test_the_accelerator_is_found_without_torchs_help(present, expected, monkeypatch):
    monkeypatch.setattr(_versions, "TORCH", (2, 5))
    monkeypatch.setattr(torch._C, "_get_privateuse1_backend_name", lambda: "npu")
    for name in ("npu", "cuda", "xpu", "mps"):
        module = types.SimpleNamespace(is_available=lambda name=name: name in present)
        monkeypatch.setattr(torch, name, module, raising=False)
    assert _versions.accelerator_type() == expected
