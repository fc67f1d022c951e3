"""Packages that add backends and ops, used as their authors would: installed, and from another folder."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.test_docs import script_of

EXAMPLE = Path(__file__).parents[2] / "examples" / "acme_backend"

NEW_OP = """
import torch
import mmops
from mmops.testing import Sample, sample_inputs

op = mmops.TensorOp(
    "scaled_square",
    tensors=[mmops.feature("input", "NC", grad=True)],
    options="float scale",
    output=mmops.Output("NC", like="input"),
    shape=lambda input, scale: input.shape,
)

@op.function
def scaled_square(input, scale=1.0):
    return op(input, float(scale))

@sample_inputs("scaled_square", dtypes=(torch.float32, torch.float64))
def samples(make):
    yield Sample("known", (make.feature([[1, 2], [3, 4]]), 2), expected=torch.tensor([[2, 8], [18, 32]]))

def backend_named(name, factor):
    backend = mmops.Backend(name, "cpu", priority=factor)
    kernel = backend.kernel("scaled_square")(lambda input, scale: input * input * scale)
    kernel.backward(deterministic=True)(lambda grad, input, scale: grad * input * scale * factor)
    return backend

right = mmops.register_backend(backend_named("right", 2))

def wrong():
    return backend_named("wrong", 1)
"""
ENTRY_POINTS = """
[mmops.backends]
absent = no_such_module:backend
exits = exits:backend
no_backend = os:sep
right = new_op:right
wrong = new_op:wrong
"""
OWN_TESTS = """
import pytest, torch

def test_fixture(device):
    assert torch.ones(1, device=device).device == device

@pytest.mark.parametrize("device", ["mine"])
def test_own_parameter(device):
    assert device == "mine"

class TestOwnFixture:
    @pytest.fixture(params=["mine"])
    def device(self, request):
        return request.param

    def test(self, device):
        assert device == "mine"
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder with the example installed, beside a package with a new op and three broken plugins."""
    folder = tmp_path_factory.mktemp("site")
    source = shutil.copytree(EXAMPLE, tmp_path_factory.mktemp("source") / "example")
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *offline, "-t", folder, source], check=True)
    (folder / "others-1.dist-info").mkdir()
    (folder / "others-1.dist-info" / "METADATA").write_text("Name: others\nVersion: 1\n")
    (folder / "others-1.dist-info" / "entry_points.txt").write_text(ENTRY_POINTS)
    (folder / "new_op.py").write_text(NEW_OP)
    (folder / "exits.py").write_text("raise SystemExit('no driver')")
    return folder


@pytest.fixture
def python(site, tmp_path):
    def run(*args):
        path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
        env = {**os.environ, "PYTHONPATH": path}
        done = subprocess.run([sys.executable, *args], cwd=tmp_path, env=env, capture_output=True, text=True)
        return done.returncode, re.sub(" +", " ", done.stdout + done.stderr)

    return run


def test_the_example_is_under_100_lines():
    files = [*EXAMPLE.glob("acme_backend/*.py"), EXAMPLE / "pyproject.toml"]
    assert sum(len(each.read_text().splitlines()) for each in files) < 100


def test_the_example_wins_the_dispatch_beside_broken_plugins(python):
    script = """
import sys, torch, mmops, mmops.cli
import new_op
assert "acme_backend.kernels" not in sys.modules
x, rois = torch.arange(1.0, 17).view(1, 1, 4, 4), torch.tensor([[0.0, 0, 0, 3, 3]])
print(mmops.explain("roi_align", x, rois, 2))
print(mmops.explain("roi_align", x, rois, 2, pool_mode="max").refusals["acme"])
print(mmops.ops.roi_align(x, rois, 2).tolist(), new_op.scaled_square(x[0, 0, :1]).tolist())
mmops.cli.main(["info"])
"""
    status, text = python("-c", script)
    assert status == 0, text
    assert "roi_align -> acme\nonly average pooling is implemented\n" in text
    assert "[[[[2.5625, 4.0], [8.3125, 9.75]]]] [[1.0, 4.0, 9.0, 16.0]]" in text
    for name, error in {
        "absent": "ModuleNotFoundError",
        "exits": "SystemExit",
        "no_backend": "TypeError",
    }.items():
        assert re.search(
            f"UserWarning: mmops backend '{name}' is unavailable: loading .* raised {error}", text
        )
        assert re.search(f"^{name} any 0 unavailable: loading .* raised {error}", text, re.MULTILINE)


def test_check_passes_the_example_and_a_new_op_without_pytest(python):
    script = """
import sys
sys.modules["pytest"] = None
import mmops.cli
assert "scaled_square" in mmops.list_ops()
print("statuses", [mmops.cli.main(["check", name]) for name in ("acme", "right", "wrong", "absent")])
"""
    status, text = python("-c", script)
    assert status == 0, text
    assert "statuses [0, 0, 1, 1]" in text
    assert "roi_align passed not provided passed passed" in text
    assert "scaled_square passed passed" in text
    assert "FAILED scaled_square-wrong-cpu-float64-gradcheck" in text
    assert "Nothing ran on backend 'absent'" in text


def test_pytest_runs_the_suite_beside_a_packages_own_tests(python, tmp_path):
    (tmp_path / "test_own.py").write_text(OWN_TESTS)
    status, text = python("-m", "pytest", "-rp", "--mmops-backend", "acme", "-k", "own or values")
    assert status == 0, text
    assert "Backend 'acme' on cpu: 3 passed, 0 failed" in text
    assert "roi_align passed not provided passed passed" in text
    for test in ("test_fixture[cpu]", "test_own_parameter[mine]", "TestOwnFixture::test[mine]"):
        assert f"PASSED test_own.py::{test}" in text


@pytest.mark.parametrize(
    ("args", "status", "message"),
    [
        (["wrong", "-k", "scaled_square"], 1, "scaled_square passed failed"),
        (["acme", "-k", "batched_nms", "-n", "1"], 1, "Nothing ran on backend 'acme'"),
        (["acne"], 4, "unknown backend 'acne'"),
    ],
)
def test_pytest_exits_with_an_error(python, args, status, message):
    got, text = python("-m", "pytest", "-q", "--mmops-backend", *args)
    assert got == status, text
    assert message in text


def test_the_guides_backend_passes_as_the_guide_shows(python):
    page = EXAMPLE.parents[1] / "docs" / "adding-a-backend.md"
    check = "import mmops.cli; mmops.cli.main('check mychip nms batched_nms'.split())\n"
    check += "raise SystemExit(mmops.cli.main('check mychip weighted_square'.split()))"
    status, text = python("-c", script_of(page) + check)
    assert status == 0, text
    shown = page.read_text(encoding="utf-8").partition("mychip nms batched_nms\n")[2].partition("```")[0]
    assert re.sub(" +", " ", shown) in text
