"""The pytest plugin: the option `--mmops-backend` and the fixture `device`."""

from __future__ import annotations

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--mmops-backend", action="append", default=[], metavar="NAME", help="test this backend")
