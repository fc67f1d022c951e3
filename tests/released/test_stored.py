"""What a release stored still opens and works. `record.py` wrote each file, named after the release."""

import io
from pathlib import Path

import pytest
import torch

import mmops
from mmops.testing import assert_close
from tests.versions import needs_torch


@pytest.fixture(params=sorted(Path(__file__).parent.glob("*.pt")), ids=lambda path: path.stem)
def stored(request):
    return torch.load(request.param, weights_only=False)


def test_modules_and_functions_give_what_they_gave(stored):
    assert len(stored["calls"]) >= 29
    for function, args, expected in stored["calls"]:
        assert_close(function(*args), expected, msg=lambda text, function=function: f"{function}: {text}")


def test_public_names_are_the_same_objects(stored):
    assert stored["names"] == {name: getattr(mmops, name) for name in stored["names"]}


def test_descriptions_and_containers_open(stored):
    assert stored["declarations"] == [mmops.feature("x", "NC", grad=True), mmops.Output("N", like="x")]
    assert str(stored["explanation"]).startswith("roi_align -> cpu")
    assert stored["container"].stack and stored["container"].data.tolist() == [1, 1]


@needs_torch("2.14", "the format in which the program was saved")
def test_an_exported_program_runs(stored):
    file, example, expected = stored["program"]
    assert_close(torch.export.load(io.BytesIO(file)).module()(*example), expected)
