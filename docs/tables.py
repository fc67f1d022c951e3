"""A hook for mkdocs. It writes the tables and lists of ops, so that adding an op edits no page."""

import importlib
import re
import sys
from typing import Any

import mmops
from mmops._core.registry import get_op
from mmops.compat.mmcv.names import SUBMODULES
from mmops.onnx._lowerings import LOWERINGS, REFUSALS

BACKENDS = ("reference", "cpu", "cuda", "mlu")


def has_kernel(name: str, op: str) -> bool:
    """Ask a copy of the backend that is available even where its hardware is absent."""
    package = f"mmops.backends.{name}"
    probe = mmops.Backend(name, None, kernels=package)
    probe._kernels = importlib.import_module(package).backend._kernels
    return probe.find_kernel(get_op(op)) is not None


def kernels() -> str:
    built_in = [op for op in mmops.list_ops() if get_op(op).public.__module__.startswith("mmops.")]
    rows = [[f"`{op}`", *("✓" * has_kernel(name, op) for name in BACKENDS), opset(op)] for op in built_in]
    return as_markdown([["Op", *BACKENDS, "ONNX"], *rows])


def opset(op: str) -> str:
    return str(LOWERINGS[op].least_opset) if op in LOWERINGS else ""


def refusals() -> str:
    return as_markdown([["Op", "Reason"], *([f"`{op}`", reason] for op, reason in sorted(REFUSALS.items()))])


def mmcv_names() -> str:
    rows = [["Submodule", "Names"]]
    for module, names in sorted(SUBMODULES.items()):
        if module.startswith("mmcv.ops."):
            rows.append([f"`{module.rpartition('.')[2]}`", ", ".join(f"`{name}`" for name in names)])
    return as_markdown(rows)


def namesakes() -> str:
    """mkdocstrings misses a function that has the name of its submodule."""
    names = [name for name in mmops.ops.__all__ if f"mmops.ops.{name}" in sys.modules]
    options = "options: {heading_level: 3, show_root_full_path: false}"
    return "\n\n".join(f"::: {getattr(mmops.ops, name).__module__}.{name}\n    {options}" for name in names)


WRITERS = {"kernels": kernels, "mmcv": mmcv_names, "namesakes": namesakes, "refusals": refusals}


def as_markdown(rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])


def on_page_markdown(markdown: str, **_: Any) -> str:
    return re.sub(r"<!-- generated: (\w+) -->", lambda found: WRITERS[found[1]](), markdown)
