"""The benchmark's rows for the host's share of a call."""

import json

import pytest

from mmops.backends import cuda
from mmops.bench.host_time import ROWS, why_not_measurable
from mmops.cli import main


@pytest.mark.skipif(bool(why_not_measurable()), reason=why_not_measurable() or "")
def test_every_row_is_measured_and_the_backend_left_as_it_was(capsys):
    from tests.cuda.emulator import stopping_at_ptx

    before = cuda.backend.why_unavailable()
    with stopping_at_ptx():
        assert main(["bench", "host_time", "--seconds", "0", "--json"]) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    assert [each["name"] for each in results] == list(ROWS)
    assert all(each["ratio"] == each["peers_ms"]["torchvision"] / each["ms"] for each in results)
    assert (cuda.backend.why_unavailable(), cuda.backend.emulated_on) == (before, None)


@pytest.mark.parametrize(
    ("name", "message"), [("host_time/nsm", "host_time/nms"), ("host_time/nms", "can't be measured: absent")]
)
def test_a_row_that_can_not_be_measured_is_refused(name, message, monkeypatch, capsys):
    monkeypatch.setattr(cuda, "why_no_triton", lambda: "absent")
    with pytest.raises(SystemExit, match="2"):
        main(["bench", name])
    assert message in capsys.readouterr().err
