"""The examples in the docs run, and the docs build as a site."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

import mmops

ROOT = Path(__file__).parents[1]


def script_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S))


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if script_of(page)]
PAGES.remove(ROOT / "docs/onnx.md")  # `make test-export` runs it.


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_of_a_page_run_as_one_script(page, tmp_path):
    if "from transformers" in script_of(page) and not importlib.util.find_spec("transformers"):
        pytest.skip("it needs Transformers, so `make test-clients` runs it")
    (tmp_path / "example.py").write_text(script_of(page), encoding="utf-8")
    finished = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr


def test_the_site_builds_without_warnings_and_lists_every_op(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", str(tmp_path)]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    page = (tmp_path / "api/index.html").read_text(encoding="utf-8")
    assert set(mmops.ops.__all__) <= set(re.findall(r'id="mmops\.ops\.(?:\w+\.)?(\w+)"', page))

    def rows(name):
        html = (tmp_path / name / "index.html").read_text(encoding="utf-8")
        cells = [re.findall(r"<td>(.*?)</td>", row) for row in html.split("<tr>")]
        return [[re.sub("<.*?>", "", cell) for cell in row] for row in cells]

    assert ["roi_align", "✓", "✓", "✓", "✓", "11"] in rows("ops")
    assert ["flip", "✓", "✓", "✓", "", "11"] in rows("ops") and any(
        "nms_match" in row for row in rows("onnx")
    )
    assert ["roi_pool", "RoIPool, roi_pool, RoIPoolFunction"] in rows("migration")
