"""Time importing mmops, and each op's first call with no kernel cache and with a warm one.

Run `python -m mmops.bench.startup [OP ...]`. Each figure comes from a new process.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile

import mmops

_PROGRAM = """
import sys, time
start = time.perf_counter()
import torch
middle = time.perf_counter()
import mmops.ops
end = time.perf_counter()
from mmops._core.registry import get_op
from mmops.testing.sample import Make, inputs_of
inputs = inputs_of(sys.argv[1])
sample = next(iter(inputs.build_samples(Make("cpu", inputs.dtypes[0])).values()))
called = time.perf_counter()
get_op(sys.argv[1]).public(*sample.args, **sample.kwargs)
print(middle - start, end - middle, time.perf_counter() - called)
"""


def _run(op: str, cache: str) -> list[float]:
    environment = {**os.environ, "NUMBA_CACHE_DIR": cache}
    printed = subprocess.check_output([sys.executable, "-c", _PROGRAM, op], env=environment, text=True)
    return [float(each) for each in printed.split()]


def main() -> None:
    print(f"{'seconds':26}{'import torch':>14}{'import mmops':>14}{'cold call':>11}{'warm call':>11}")
    for op in sys.argv[1:] or mmops.list_ops():
        with tempfile.TemporaryDirectory() as cache:
            cold, (torch_import, own_import, warm) = _run(op, cache)[2], _run(op, cache)
        print(f"{op:26}{torch_import:14.3f}{own_import:14.3f}{cold:11.2f}{warm:11.2f}", flush=True)


if __name__ == "__main__":
    main()
