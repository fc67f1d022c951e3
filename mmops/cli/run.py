"""Run a script, a module or a command with the ops of mmcv, or of other libraries, served by mmops."""

from __future__ import annotations

import argparse
import errno
import os
import shutil
import signal
import subprocess
import sys

from mmops.cli import UsageError
from mmops.compat import _adapters, _inherit

# The system's own words for these speak of the script, which exists.
_CAUSES: dict[int | None, str] = {
    errno.ENOENT: "the interpreter on its #! line is missing, or the line ends in a carriage return",
    errno.ENOEXEC: "it has no #! line, and is no program for this machine",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "mmops run [-h] [--with ADAPTER] (SCRIPT | -m MODULE | COMMAND) [ARGUMENT ...]"
    parser.add_argument(
        "--with",
        dest="adapters",
        action="append",
        default=[],
        metavar="ADAPTER",
        help=f"{', '.join(_adapters.ADAPTERS)}; repeat it or use commas for several (default: mmcv)",
    )
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument(
        "arguments",
        nargs=argparse.REMAINDER,
        metavar="ARGUMENT",
        help="a Python script, a module, or a command such as torchrun; then its own arguments",
    )


def run(options: argparse.Namespace) -> int:
    arguments = options.arguments[1:] if options.arguments[:1] == ["--"] else options.arguments
    if not arguments:
        raise UsageError("name a script, a module or a command to run")
    try:
        adapters = _adapters.choose([each.split(",") for each in options.adapters])
    except ValueError as error:
        raise UsageError(str(error)) from error
    command = [sys.executable, "-m", *arguments] if options.module else _command(*arguments)
    try:
        return _become(command, os.environ | _inherit.variables(adapters))
    except OSError as error:
        raise UsageError(f"can't start {command[0]}: {_CAUSES.get(error.errno, error.strerror)}") from error


def _become(command: list[str], environment: dict[str, str]) -> int:
    if os.name == "nt":  # There, exec returns to the shell while the program still runs.
        return subprocess.call(command, env=environment)
    # Python ignores SIGPIPE, and a shell script would inherit that.
    handler = signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        # A new program under the same process id gets argv, signals and the exit status as `python` would.
        os.execve(command[0], command, environment)
    finally:
        signal.signal(signal.SIGPIPE, handler)


def _command(target: str, *arguments: str) -> list[str]:
    program = None if target.endswith(".py") else shutil.which(target)
    if program is None and not os.path.exists(target):
        raise UsageError(f"{target} is neither a file nor a command on the PATH; for a module, use -m")
    if program is None and target.endswith(".sh"):
        raise UsageError(f"{target} is not executable; use `mmops run bash {target}`")
    return [program, *arguments] if program else [sys.executable, target, *arguments]
