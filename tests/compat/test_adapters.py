"""What all adapters share: their names, the hook on imports, and the way to new processes."""

import importlib
import os
import runpy
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from unittest import mock

import pytest

import mmops.compat
from mmops.cli import main
from mmops.compat import _hooks
from mmops.compat._adapters import ADAPTERS, choose


@pytest.fixture
def library(tmp_path, monkeypatch):
    """A package `orchard` with two modules, neither imported."""
    (tmp_path / "orchard").mkdir()
    (tmp_path / "orchard/__init__.py").write_text("__version__ = '9.1'")
    for name in ("apple", "pear"):
        (tmp_path / f"orchard/{name}.py").write_text("visits = 0")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(_hooks._WATCHER, "patches", list(_hooks._WATCHER.patches))
    yield
    for name in ("orchard", "orchard.apple", "orchard.pear"):
        sys.modules.pop(name, None)


def visit(module):
    module.visits += 1


def test_a_patch_reaches_modules_imported_before_and_after_once_each(library):
    apple = importlib.import_module("orchard.apple")
    for _ in range(2):
        _hooks.after_import("orchard.*", visit)
    assert apple.visits == 1 and "orchard.pear" not in sys.modules
    pear = importlib.import_module("orchard.pear")
    assert pear.visits == importlib.reload(pear).visits == 1
    assert type(pear.__loader__) is type(pear.__spec__.loader) is SourceFileLoader
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("orchard.plum")


def test_a_patch_that_fails_warns_and_the_import_goes_on(library):
    _hooks.after_import("orchard.pear", lambda module: module.stone)
    with pytest.warns(
        mmops.compat.AdapterWarning, match=r"leaves orchard\.pear as it is.*orchard 9\.1.*stone"
    ):
        assert importlib.import_module("orchard.pear").visits == 0


def test_a_library_that_is_absent_is_named():
    with pytest.raises(ModuleNotFoundError, match="pip install orchard"):
        _hooks.require("orchard")


def test_names_come_in_any_case_and_in_lists():
    assert choose(()) == choose(["MMCV"]) == choose([["mmcv"]]) == ["mmcv"]
    assert choose([[]]) == []


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [("detectron", ValueError, "unknown adapter 'detectron'.*mmcv"), (os, TypeError, "named by a string")],
)
def test_a_wrong_name_installs_nothing(name, error, message):
    before = dict(os.environ)
    with pytest.raises(error, match=message):
        mmops.compat.install("mmcv", name)
    assert dict(os.environ) == before


def test_every_adapter_can_wake_in_a_new_process(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    startup = runpy.run_path(Path(mmops.compat.__file__).parent / "_startup/sitecustomize.py")
    assert set(startup["_WAKES"]) == set(ADAPTERS)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [([], ["mmcv"]), (["--with", ",".join(ADAPTERS).upper(), "--with=mmcv"], list(ADAPTERS))],
)
def test_run_hands_the_adapters_on(arguments, expected, monkeypatch):
    monkeypatch.delenv("MMOPS_ADAPTERS", raising=False)
    with mock.patch("mmops.cli.run._become") as become:
        main(["run", *arguments, "-m", "train", "--with", "care"])
    command, environment = become.call_args.args
    assert command[1:] == ["-m", "train", "--with", "care"]
    assert environment["MMOPS_ADAPTERS"].split(",") == expected


def test_run_refuses_an_unknown_adapter(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", "--with", "detectron", "-m", "train"])
    assert "unknown adapter 'detectron'" in capsys.readouterr().err


def test_info_lists_the_adapters(capsys, monkeypatch):
    monkeypatch.setenv("MMOPS_ADAPTERS", "mmcv")
    assert main(["info"]) == 0
    rows = {line.split()[0]: line.split() for line in capsys.readouterr().out.splitlines() if line.strip()}
    assert set(ADAPTERS) <= set(rows) and rows["mmcv"][-1] == "on"
