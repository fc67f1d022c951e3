"""OpenMMLab's packages that need older versions than the main environment has, with no file edited."""

import collections.abc
import contextlib
import importlib.util
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from mmengine import Config

from mmops._core import run
from scripts import mmdet_models

# MMRotate's release imports a name that Python 3.10 dropped, and MMagic and imgaug names that NumPy 2 did.
collections.Sequence = collections.abc.Sequence
if not hasattr(np, "sctypes"):
    np.bool8 = np.bool_
    np.sctypes = {
        "float": [np.float16, np.float32, np.float64],
        "int": [np.int8, np.int16, np.int32, np.int64],
        "uint": [np.uint8, np.uint16, np.uint32, np.uint64],
    }


@pytest.fixture
def shipped():
    """Return a function that loads a package's own config, enters its scope and forbids fallback."""
    with contextlib.ExitStack() as stack:

        def load(package, name):
            stack.enter_context(mmdet_models.as_in_a_runner(package))
            config = Config.fromfile(
                Path(importlib.util.find_spec(package).origin).with_name(".mim") / "configs" / name
            )
            config.model = mmdet_models.without_downloads(config.model)
            return config

        yield load


@pytest.fixture
def ops_that_ran():
    """Return a function that names the ops that have run forward, and those that have run backward."""
    with (
        mock.patch.object(run, "forward", wraps=run.forward) as forward,
        mock.patch.object(run, "backward", wraps=run.backward) as backward,
    ):
        yield lambda: [
            " ".join(sorted({call.args[0].name for call in spy.call_args_list}))
            for spy in (forward, backward)
        ]
