"""The `mmops` command. Each module here is a subcommand, with `add_arguments` and `run`."""

from __future__ import annotations

import argparse
import importlib
import os
import pkgutil
import sys
from collections.abc import Sequence
from types import ModuleType

import mmops

_INTERRUPTED = 130  # As a shell reports SIGINT.


class UsageError(Exception):
    """The command line is wrong. It is reported with the usage, and with no traceback."""


def main(argv: Sequence[str] | None = None) -> int:
    try:
        try:
            return _run(argv)
        finally:
            print(end="", flush=True)  # Fail here, and not while the interpreter exits.
    except KeyboardInterrupt:
        return _INTERRUPTED
    except OSError as error:
        if not isinstance(error, BrokenPipeError):  # A reader such as `head` has merely seen enough.
            print(f"mmops: error: {error}", file=sys.stderr)
        _drop_unwritten_output()
        return 1


def subcommands() -> dict[str, ModuleType]:
    names = [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]
    return {name: importlib.import_module(f"{__name__}.{name}") for name in names}


def _run(argv: Sequence[str] | None) -> int:
    parser = argparse.ArgumentParser(prog="mmops", description=mmops.__doc__)
    parser.add_argument("--version", action="version", version=f"mmops {mmops.__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    commands = subcommands()
    for name, command in commands.items():
        command.add_arguments(subparsers.add_parser(name, help=command.__doc__, description=command.__doc__))
    options = parser.parse_args(argv)
    try:
        return commands[options.command].run(options)
    except (UsageError, mmops.NoKernelError) as error:
        subparsers.choices[options.command].error(str(error))


def _drop_unwritten_output() -> None:
    """The interpreter would try to write it again when it exits, and report that failure too."""
    try:
        print(end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
