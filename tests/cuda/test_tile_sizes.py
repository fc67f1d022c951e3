"""The table of tile sizes, and the script that tunes it. The script's timer is a stand-in."""

import math
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.cuda.kernels import triton_ops  # isort: skip  # Skips this module where Triton is absent.

import mmops
from mmops.backends.cuda._runtime import launch, tile_sizes
from mmops.backends.cuda._runtime.tile_sizes import TILE_SIZES, TileSize
from mmops.testing import Make, assert_close
from mmops.testing.sample import inputs_of
from scripts import tune_tiles
from tests.cuda.device import on_cuda
from tests.cuda.test_pooling import planar_maps


@pytest.fixture
def row():
    with mock.patch.dict(TILE_SIZES, toy=TileSize(16, 16, 4)):
        yield "toy"


def distance_from(ideal, row, step=1.0):
    return lambda call: (
        1 + step * sum(abs(math.log2(a / b)) for a, b in zip(TILE_SIZES[row], ideal, strict=True))
    )


def test_the_search_walks_to_the_fastest_tile(row):
    found = tune_tiles.tune(row, [lambda: torch.ones(1)], distance_from((128, 4, 8), row))
    assert found == ((128, 4, 8), pytest.approx(1 / 7))
    assert TILE_SIZES[row] == (128, 4, 8)


def test_a_gain_within_the_noise_changes_nothing(row):
    assert tune_tiles.tune(row, [lambda: torch.ones(1)], distance_from((128, 4, 8), row, 0.01)) == (
        (16, 16, 4),
        1,
    )


def test_a_tile_that_is_wrong_or_does_not_build_never_wins(row, capsys):
    def call():
        if TILE_SIZES[row].warps > 4:
            raise launch.KernelUnavailable("out of registers")
        return torch.tensor(float(TILE_SIZES[row].rows > 32))

    assert tune_tiles.tune(row, [call], distance_from((128, 4, 8), row))[0] == (32, 4, 4)
    assert "is rejected: out of registers" in capsys.readouterr().out


def test_a_tile_keeps_its_axes_and_its_limits():
    assert set(tune_tiles.neighbours(TileSize(1, 1, 32))) == {(2, 1, 32), (1, 1, 16)}
    assert {each.columns for each in tune_tiles.neighbours(TileSize(8, 2, 1))} == {2, 4}


def test_writing_a_row_changes_that_row_alone():
    source = Path(tile_sizes.__file__).read_text()
    for row in TILE_SIZES:
        names = {}
        exec(tune_tiles.rewritten(source, row, TileSize(3, 5, 7)), names)
        assert names["TILE_SIZES"] == {**TILE_SIZES, row: (3, 5, 7)}


def test_the_script_tunes_the_rows_that_are_read_and_writes_them(row, tmp_path, monkeypatch, capsys):
    table = tmp_path / "tile_sizes.py"
    table.write_text('{"toy": TileSize(16, 16, 4),  # Rows (of toys).\n}')
    timer = distance_from((32, 16, 2), row)
    monkeypatch.setattr(tile_sizes, "__file__", str(table))
    monkeypatch.setattr("sys.argv", ["tune_tiles", "--write", "toy", "nms"])
    monkeypatch.setattr(tune_tiles, "kernel_ms", timer)
    monkeypatch.setattr(tune_tiles, "find_workloads", lambda *_: [])
    monkeypatch.setattr(
        tune_tiles, "further_calls", lambda device: [lambda: torch.tensor(len(TILE_SIZES[row]))]
    )
    with mock.patch.multiple(
        "torch.cuda", is_available=lambda: True, current_device=int, get_device_name=str
    ):
        tune_tiles.main()
    assert table.read_text() == '{"toy": TileSize(32, 16, 2),  # Rows (of toys).\n}'
    assert capsys.readouterr().out.splitlines()[1:] == [
        "toy: (16, 16, 4) -> (32, 16, 2), 0.33 of the time",
        "nms: no call reads it",
    ]


@pytest.mark.parametrize(
    ("argument", "message"), [("nms", "finds no CUDA device"), ("mns", "unknown row 'mns'")]
)
def test_the_script_says_why_it_cannot_start(argument, message, capsys):
    with (
        mock.patch("sys.argv", ["tune_tiles", argument]),
        mock.patch("torch.cuda.is_available", return_value=False),
        pytest.raises(SystemExit),
    ):
        tune_tiles.main()
    assert message in capsys.readouterr().err


@on_cuda
def test_the_rows_that_the_further_calls_read(device):
    before = dict(TILE_SIZES)
    read = set().union(*map(tune_tiles.rows_read_by, tune_tiles.further_calls(device, scale=1e-4)))
    assert read >= {
        row for row in TILE_SIZES if row.startswith(("carafe", "bbox", "box_iou", "nms_", "focal"))
    }
    assert "pool" not in read
    assert list(TILE_SIZES.items()) == list(before.items())


@pytest.mark.parametrize(
    "op",
    ["roi_align", "carafe", "modulated_deform_conv2d", "multi_scale_deform_attn", "nms", "bbox_overlaps"],
)
@on_cuda
def test_other_tiles_give_the_same_results(device, op):
    sample = next(iter(inputs_of(op).build_samples(Make(device, torch.float32)).values()))
    leaves = [each.requires_grad_() for each in sample.args[:1] if triton_ops()[op].differentiable]

    def outcome():
        result = triton_ops()[op](*triton_ops()[op].normalise(*sample.args, **sample.kwargs))
        return result, leaves and torch.autograd.grad(result, leaves, result.detach())

    with mmops.use_backend("reference"):
        expected = outcome()
    odd = {row: TileSize(1, min(tile.columns, 2), 2 * tile.warps) for row, tile in TILE_SIZES.items()}
    with mock.patch.dict(TILE_SIZES, odd), planar_maps(read_in_place=False):
        assert_close(outcome(), expected)
