import re

import pytest

from tests.test_package import python


@pytest.mark.slow
def test_the_pillar_detector_finds_nine_in_ten_unseen_cars(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # Other tests have the other cores.
    printed = python("examples/detect_cars.py", "--output", str(tmp_path))
    hits, cars = map(int, re.search(r"\((\d+) of (\d+) cars in 50 unseen scans\)", printed).groups())
    assert hits >= 0.9 * cars > 200
    assert "The scans are synthetic." in printed
    assert (tmp_path / "cars.png").read_bytes().startswith(b"\x89PNG")
