"""The names of a submodule that are no ops: what it imports, its helpers, its `ext_module`.

They are plain Python, which mmcv-lite ships. So its own file runs, less what mmops serves, and its helpers
then call mmops's ops.
"""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any


def on_first_use(module: ModuleType, served: Mapping[str, Any]) -> Callable[[str], Any]:
    """Return the `__getattr__` of a submodule of `mmcv.ops`."""
    has_run = False

    def find(name: str) -> Any:
        nonlocal has_run
        if not has_run and (name == "__all__" or not name.startswith("__")):
            has_run = True
            _run_the_rest(module, served)
        if name not in vars(module):
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        return vars(module)[name]

    return find


def _run_the_rest(module: ModuleType, served: Mapping[str, Any]) -> None:
    path = Path(sys.modules["mmcv"].__path__[0], "ops", module.__name__.rpartition(".")[2] + ".py")
    if not path.is_file():  # As in a frozen program.
        return
    tree = ast.parse(path.read_bytes())
    # Each condition asks for parrots or for one vendor, whose code would replace registered layers.
    usual = [inner for each in tree.body for inner in (each.orelse if isinstance(each, ast.If) else [each])]
    tree.body = [each for each in usual if _name_defined(each) not in served]
    before = dict(vars(module))
    exec(compile(tree, path, "exec", dont_inherit=True), vars(module))
    vars(module).update(before)


def _name_defined(statement: ast.stmt) -> str | None:
    if isinstance(statement, ast.Assign):
        return ast.unparse(statement.targets[0])
    return statement.name if isinstance(statement, ast.ClassDef | ast.FunctionDef) else None
