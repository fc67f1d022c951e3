"""The op x backend table in the docs is true."""

import importlib
import re
from pathlib import Path

import mmops
from mmops._core.registry import get_op

BACKENDS = ("reference", "cpu", "cuda", "mlu")


def has_kernel(name, op):
    """Ask a copy of the backend that is available even where its hardware is absent."""
    package = f"mmops.backends.{name}"
    probe = mmops.Backend(name, None, kernels=package)
    probe._kernels = importlib.import_module(package).backend._kernels
    return probe.find_kernel(get_op(op)) is not None


def test_the_table_has_every_op_and_marks_every_kernel():
    page = (Path(__file__).parents[1] / "docs/ops.md").read_text(encoding="utf-8")
    table = page.partition(f"| Op | {' | '.join(BACKENDS)} |")[2].partition("\n\n")[0]
    rows = re.findall(r"^\| `(\w+)` \|(.*)\|$", table, re.M)
    documented = {op: [cell.strip() == "✓" for cell in cells.split("|")] for op, cells in rows}
    built_in = [op for op in mmops.list_ops() if get_op(op).public.__module__.startswith("mmops.")]
    assert documented == {op: [has_kernel(name, op) for name in BACKENDS] for op in built_in}
