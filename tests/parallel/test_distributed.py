import subprocess
import sys
from pathlib import Path

import torch

from mmops.testing import assert_close


def test_two_gloo_ranks_reach_the_weights_of_one_process(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    script = Path(__file__).with_name("two_ranks.py")
    subprocess.run([*torchrun, "--nproc-per-node=2", script, tmp_path], check=True, timeout=600)
    for rank in range(2):
        weights = torch.load(tmp_path / f"{rank}.pt")
        start, expected = weights.pop("start"), weights.pop("one process")
        assert not any(torch.equal(start[name], expected[name]) for name in start)
        assert list(weights) == ["forward", "loss returned", "update inside", "mmengine"]
        assert_close(weights, dict.fromkeys(weights, expected))
