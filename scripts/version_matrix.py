"""Run the tests on other versions of torch, Python, NumPy and Numba, each set in an environment of its own.

python scripts/version_matrix.py                            # every row, the usual tests
python scripts/version_matrix.py torch2.5 -- tests/core     # one row; the rest goes to pytest
python scripts/version_matrix.py torch2.8 --install-only --python /opt/python3.13/bin/python
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent


class Row(NamedTuple):
    python: str
    pins: tuple[str, ...]


ROWS = {
    "torch2.5": Row("3.10", ("torch==2.5.1", "torchvision==0.20.1", "numpy==1.26.*", "numba==0.61.0")),
    "torch2.8": Row("3.13", ("torch==2.8.0", "torchvision==0.23.0", "numpy>=2")),
    "newest": Row("3.12", ("torch", "torchvision", "numpy", "numba")),
}
TESTS = (
    "tests/core",
    "tests/ops",
    "tests/layout",
    "tests/parallel",
    "tests/export",
    "tests/onnx/test_models.py",
    "tests/test_conformance.py",
)


def install(row: Row, folder: Path, python: str) -> Path:
    """Make or update the environment in `folder`, and return its interpreter."""
    interpreter = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not interpreter.exists():
        subprocess.run([python, "-m", "venv", folder], check=True)
    # Byte-compiling all of torch takes longer than the tests that import a part of it.
    pip = [interpreter, "-m", "pip", "install", "--quiet", "--no-compile", "--upgrade"]
    subprocess.run(
        [*pip, *row.pins, "hypothesis", "pytest", "--editable", f"{ROOT}[bench,demo,onnx]"], check=True
    )
    return interpreter


def main(argv: list[str]) -> int:
    split = argv.index("--") if "--" in argv else len(argv)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)} (default: all)")
    parser.add_argument("--folder", type=Path, default=ROOT / ".venvs", help="holds the environments")
    parser.add_argument("--python", help="make new environments with this (default: the row's, on the PATH)")
    parser.add_argument("--install-only", action="store_true", help="run no test")
    options = parser.parse_args(argv[:split])
    pythons = {}
    for name in options.rows or ROWS:
        if name not in ROWS:
            parser.error(f"ROW must be one of {', '.join(ROWS)}, got {name!r}")
        pythons[name] = options.python or f"python{ROWS[name].python}"
        if not shutil.which(pythons[name]):
            parser.error(f"{name} needs {pythons[name]}; put it on the PATH, or name another with --python")

    failed = []
    for name, python in pythons.items():
        print(f"{name}: {' '.join(ROWS[name].pins)}", flush=True)
        interpreter = install(ROWS[name], options.folder.resolve() / name, python)
        pytest = [interpreter, "-m", "pytest", "--quiet", *(argv[split + 1 :] or TESTS)]
        if not options.install_only and subprocess.run(pytest, cwd=ROOT).returncode:
            failed.append(name)
    if failed:
        print(f"failed on {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
