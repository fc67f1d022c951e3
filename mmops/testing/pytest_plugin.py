"""The pytest plugin: the option `--mmops-backend` and the fixture `device`."""

from __future__ import annotations

from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest
import torch

from mmops._core import registry
from mmops.testing import simulate_mlu, targets
from mmops.testing.conformance import Case
from mmops.testing.report import FAILED, NOT_PROVIDED, PASSED, Report, Result


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("mmops")
    group.addoption(
        "--mmops-backend",
        action="append",
        default=[],
        metavar="NAME",
        help="also run the conformance suite on this backend, and give tests its devices as `device`",
    )
    group.addoption("--mmops-simulate-mlu", action="store_true", help="first add two simulated MLUs")


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("mmops_simulate_mlu"):
        simulate_mlu()


def pytest_sessionstart(session: pytest.Session) -> None:
    names = session.config.getoption("mmops_backend")
    try:
        for name in names:
            registry.get_backend(name)
    except ValueError as error:
        raise pytest.UsageError(f"--mmops-backend: {error}") from error
    if names:
        session.config.pluginmanager.register(_Conformance())


@pytest.fixture
def device(_mmops_device: torch.device) -> torch.device:
    """Each device of this machine in turn; with `--mmops-backend`, those that the backend is checked on."""
    return _mmops_device


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    # Under a name of its own, so that a project's own `device` fixture or parameter is left alone.
    if "_mmops_device" in metafunc.fixturenames:
        backends = [registry.get_backend(name) for name in metafunc.config.getoption("mmops_backend")]
        chosen = [device for backend in backends for device in targets.devices_for(backend)]
        devices = list(dict.fromkeys(chosen)) if backends else targets.devices()
        metafunc.parametrize("_mmops_device", devices, ids=str)


def _case_of(item: pytest.Item) -> Case | None:
    case = item.callspec.params.get("case") if hasattr(item, "callspec") else None
    return case if isinstance(case, Case) else None


class _Conformance:
    """Adds the suite to what pytest collects, and sums it up at the end."""

    def __init__(self) -> None:
        self.results: list[Result] = []

    @pytest.hookimpl(tryfirst=True)  # Before -k deselects.
    def pytest_collection_modifyitems(self, session: pytest.Session, items: list[pytest.Item]) -> None:
        if not any(map(_case_of, items)):
            path = Path(__file__).with_name("suite.py")
            suite = pytest.Module.from_parent(session, path=path, nodeid="mmops/testing/suite.py")
            items.extend(session.genitems(suite))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: Any) -> Generator[None, Any, Any]:
        made = yield
        if (case := _case_of(item)) and (made.when == "call" or made.failed):
            status = PASSED if made.passed else FAILED if made.failed else NOT_PROVIDED
            # An attribute of the report also comes back from a pytest-xdist worker.
            made.mmops_result = list(case.result(status, str(call.excinfo.value) if made.skipped else ""))
        return made

    def pytest_runtest_logreport(self, report: Any) -> None:
        if hasattr(report, "mmops_result"):
            self.results.append(Result(*report.mmops_result))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if text := str(Report(self.results)):
            terminalreporter.section("mmops conformance")
            terminalreporter.write_line(text)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        is_worker = hasattr(session.config, "workerinput")  # It sees only its share.
        if (
            not is_worker
            and session.exitstatus == pytest.ExitCode.OK
            and Report(self.results).idle_backends()
        ):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
