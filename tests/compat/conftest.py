import os
from unittest import mock

import pytest

import mmops.compat


@pytest.fixture(scope="session")
def installed():
    """Install in this process, but keep the subprocesses of other tests out of it."""
    with mock.patch.dict(os.environ):
        mmops.compat.install()


@pytest.fixture
def models(installed):
    with mock.patch.dict(os.environ):
        from scripts import mmdet_models
    with mmdet_models.as_in_a_runner():
        yield mmdet_models
