"""A cached kernel is outdated by a change to anything that it reaches, and by nothing else."""

import importlib
import sys

import pytest

from mmops.backends.cpu._runtime.fingerprint import fingerprint

SOURCES = {
    "kernels": """
from mmops.backends.cpu._runtime.jit import kernel
from edited import steps
from edited.registered import stub

def around(scale):
    return kernel(lambda x: steps.outer(x) * scale + stub(x))

scaled = around(2)

def on_the_host():
    return "host"
""",
    "steps": """
from typing import NamedTuple
from numba.extending import intrinsic
from mmops.backends.cpu._runtime.jit import step
from edited.constants import TABLE, WIDTH

class Pair(NamedTuple):
    low: int
    high: int

def emit(builder, value):
    return builder.neg(value)

@intrinsic
def negate(typing_context, x):
    return x(x), lambda context, builder, _, args: emit(builder, args[0])

@step
def inner(x):
    return negate(x) + WIDTH + TABLE[0]  # A comment.

@step
def outer(x):
    return inner(Pair(x, x)[0])

@step
def unused(x):
    return x - 1
""",
    "constants": "import numpy as np\nWIDTH, TABLE, OTHER = 16, np.arange(3), 'other'",
    "registered": """
from numba.extending import overload

def stub(x): ...

@overload(stub)
def _(x):
    return lambda x: x + 100
""",
}


@pytest.fixture
def fingerprint_after(tmp_path_factory, monkeypatch):
    def load(old, new):
        root = tmp_path_factory.mktemp("package")
        (root / "edited").mkdir()
        (root / "edited/__init__.py").touch()
        for name, source in SOURCES.items():
            (root / f"edited/{name}.py").write_text(source.replace(old, new))
        monkeypatch.syspath_prepend(root)
        try:
            return fingerprint(importlib.import_module("edited.kernels").scaled)
        finally:
            for name in ("edited", *(f"edited.{name}" for name in SOURCES)):
                sys.modules.pop(name, None)

    return load


@pytest.mark.parametrize(
    ("old", "new", "is_outdated"),
    [
        ("* scale", "/ scale", True),
        ("around(2)", "around(3)", True),
        ("+ WIDTH", "- WIDTH", True),
        ("builder.neg", "builder.not_", True),
        ("= 16", "= 8", True),
        ("arange(3)", "arange(1, 4)", True),
        ("low: int\n    high: int", "high: int\n    low: int", True),
        ("x + 100", "x + 101", True),
        ("A comment.", "Another,\n    # on two lines.", False),
        ("x - 1", "x - 2", False),
        ('"host"', '"other"', False),
        ("'other'", "'changed'", False),
    ],
)
def test_an_edit(fingerprint_after, old, new, is_outdated):
    assert any(old in source for source in SOURCES.values())
    assert (fingerprint_after(old, new) != fingerprint_after(old, old)) == is_outdated
