"""The `mmops` command. Each module here is a subcommand, with `add_arguments` and `run`."""

from __future__ import annotations

import argparse
import importlib
import pkgutil
from collections.abc import Sequence

import mmops


class UsageError(Exception):
    """The command line is wrong. It is reported with the usage, and with no traceback."""


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="mmops", description=mmops.__doc__)
    parser.add_argument("--version", action="version", version=f"mmops {mmops.__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    commands = {}
    for name in (module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")):
        command = commands[name] = importlib.import_module(f"{__name__}.{name}")
        command.add_arguments(subparsers.add_parser(name, help=command.__doc__, description=command.__doc__))
    options = parser.parse_args(argv)
    try:
        return commands[options.command].run(options)
    except UsageError as error:
        subparsers.choices[options.command].error(str(error))
