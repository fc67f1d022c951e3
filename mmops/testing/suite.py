"""The conformance suite as a pytest module. `pytest --mmops-backend NAME` collects it from anywhere."""

import pytest

from mmops.testing.conformance import Case, NotProvided, cases


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    metafunc.parametrize("case", list(cases(metafunc.config.getoption("mmops_backend"))), ids=str)


def test_conformance(case: Case) -> None:
    try:
        case.run()
    except NotProvided as reason:
        pytest.skip(str(reason))
