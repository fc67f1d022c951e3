"""Running a test on the cuda backend: on a GPU if there is one, and else in Triton's interpreter.

The interpreter must be chosen before Triton is imported, so it lives in one child process.
"""

import faulthandler
import functools
import importlib
import inspect
import multiprocessing
import os
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import pytest

_SECONDS_UNTIL_HUNG = 900


def on_cuda(test):
    """Run `test(device, ...)` pinned to the cuda backend. Its other arguments must be picklable."""

    @functools.wraps(test)
    def run(**arguments):
        import torch

        if torch.cuda.is_available():
            return _run_pinned(test, torch.device("cuda", torch.cuda.device_count() - 1), arguments)
        pytest.importorskip("triton", reason="triton is not installed")
        try:
            failure = _child().submit(_run_by_name, test.__module__, test.__name__, arguments).result()
        except BrokenProcessPool:
            _child.cache_clear()
            failure = "the interpreter's process crashed or hung"
        if failure:
            pytest.fail(failure, pytrace=False)

    signature = inspect.signature(test)
    run.__signature__ = signature.replace(parameters=list(signature.parameters.values())[1:])
    return run


@functools.cache
def _child():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_start_interpreter)


def _start_interpreter():
    os.environ["TRITON_INTERPRET"] = "1"
    import torch

    import mmops
    from tests.cuda import sanitizer, shortcuts

    torch.set_num_threads(1)
    warnings.simplefilter("error", mmops.FallbackWarning)
    sanitizer.install()
    shortcuts.install()


def _run_by_name(module, name, arguments):
    import torch

    faulthandler.dump_traceback_later(_SECONDS_UNTIL_HUNG, exit=True)
    try:
        _run_pinned(
            getattr(importlib.import_module(module), name).__wrapped__, torch.device("cpu"), arguments
        )
    except BaseException:  # Those of pytest are no Exception.
        return traceback.format_exc()
    finally:
        faulthandler.cancel_dump_traceback_later()
    return None


def _run_pinned(test, device, arguments):
    import mmops

    with mmops.use_backend("cuda"):
        test(device, **arguments)
